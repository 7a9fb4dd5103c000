"""Experts spread over the ranks of a `torch.distributed` group."""

from anymoe.parallel.exchange import AllToAllV
from anymoe.parallel.sharding import check, shard_experts

__all__ = ["AllToAllV", "check", "shard_experts"]
