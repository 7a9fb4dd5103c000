"""The MoE layer and its parts, as `torch.nn` modules."""

from anymoe.nn.adapters import add_adapters, load_adapters, save_adapters
from anymoe.nn.experts import Experts
from anymoe.nn.moe import MoE
from anymoe.nn.norm import RMSNorm
from anymoe.nn.router import Router, Routing

__all__ = ["Experts", "MoE", "RMSNorm", "Router", "Routing", "add_adapters", "load_adapters", "save_adapters"]
