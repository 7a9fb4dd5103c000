"""Hands the factors of PEFT's `ParamWrapper` to `anymoe.experts`, where PEFT would add their product to the stack."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from anymoe.formats import Packed
from anymoe.models.interface import on_anymoe, on_interface, transposed
from anymoe.models.llama4 import SparseLlama4Experts
from anymoe.nn.stacks import SHARDING, joined, rebound
from anymoe.ops.experts.api import Adapter

Method = Callable[..., Any]
KEYWORDS = {"gate_up_proj": "gate_up_adapter", "up_proj": "gate_up_adapter", "down_proj": "down_adapter"}
_ONLY_OURS = (
    "which only anymoe runs; call anymoe.patch again, and leave out whatever replaces its forward, such as "
    "use_liger_kernel"
)


def forward(swapped: str, original: Method, self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """There is one wrapper for each adapted stack, one within the other. Each adds a keyword for the experts."""
    keyword = KEYWORDS.get(self.parameter_name)
    if keyword is None or self.disable_adapters or self.merged or "adapter_names" in kwargs:
        return original(self, x, *args, **kwargs)
    experts, held = self.get_base_layer(), self.lora_A
    names = [name for name in self.active_adapters if name in held]
    if not _takes_factors(experts, self.parameter_name):
        if _dropout(self, names):
            raise ValueError(f"{type(experts).__name__} has lora_dropout, {_ONLY_OURS}")
        return original(self, x, *args, **kwargs)
    flip = getattr(self, swapped) == transposed(experts)
    if pairs := [_factors(self, name, flip) for name in names]:
        kwargs[keyword] = joined(pairs)
    if rate := _dropout(self, names):
        kwargs["adapter_dropout"] = rate
    return self.base_layer(x, *args, **kwargs)


def _dropout(wrapper: Any, names: list[str]) -> float:
    """The rate that is in force."""
    held, rates = wrapper.lora_dropout, []
    for name in names:
        module = held[name]
        rates.append(module.p if module.training and isinstance(module, torch.nn.Dropout) else 0.0)
        if rates[-1] != rates[0]:
            raise ValueError(f"lora_dropout is {rates[0]} and {rates[-1]}, but must be one for all active adapters")
    return rates[0] if rates else 0.0


def _takes_factors(experts: Any, name: str) -> bool:
    ours = isinstance(experts, SparseLlama4Experts) or (on_interface(experts) and on_anymoe(experts))
    weight = getattr(experts, name)
    sharded = SHARDING in experts.__dict__
    if ours and not rebound(experts):  # FSDP2 makes a DTensor whole again; transformers' own parallelism does not
        return sharded or not isinstance(weight, DTensor) or hasattr(type(experts), "unshard")
    if sharded or isinstance(weight, Packed):
        raise ValueError(f"{type(experts).__name__} is {'sharded' if sharded else 'packed'}, {_ONLY_OURS}")
    return False


def _factors(wrapper: Any, name: str, flip: bool) -> Adapter:
    """Views. PEFT's A is [E*r,in], the expert first, and its B is [out,r*E], the expert last."""
    a, b, count = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.num_experts
    a, b = a.reshape(count, -1, a.shape[1]), b.reshape(b.shape[0], -1, count).permute(2, 0, 1)
    if flip:  # PEFT takes Llama 4's inputs for its outputs
        a, b = b.mT, a.mT
    return a, b, float(wrapper.scaling[name])
