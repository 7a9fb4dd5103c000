"""Experts spread over the ranks of a `torch.distributed` group."""

from anymoe.parallel.exchange import AllToAllV

__all__ = ["AllToAllV"]
