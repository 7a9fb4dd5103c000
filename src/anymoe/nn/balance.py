"""How evenly the experts are loaded: counts, auxiliary losses and capacity. Nothing here waits for the device."""

import torch
from torch import Tensor

from anymoe.private.torch import in_backward


def count(ids: Tensor, num_experts: int) -> Tensor:
    """How often each expert is named in ids. `bincount` would read the largest id back to the host."""
    bins = ids.flatten().clamp(-1, num_experts) + 1  # skipped slots fall in the two outer bins
    return bins.new_zeros(num_experts + 2).scatter_add_(0, bins, torch.ones_like(bins))[1:-1]


@torch.library.custom_op("anymoe::add_load", mutates_args=["load"])
def add_load(load: Tensor, ids: Tensor) -> None:
    """Add to the running counts, unless this is activation checkpointing repeating a forward pass during backward.

    It is an operator so that compiled code asks each time it runs, not once when it is traced.
    """
    if not in_backward():
        load += count(ids, len(load))


def balance_loss(log_scores: Tensor, counts: Tensor) -> Tensor:
    """The Switch Transformer's loss: E * sum(share of the choices * share of the score), which is 1 when even."""
    tokens, num_experts = log_scores.shape
    score_share = log_scores.softmax(-1).sum(0) / max(tokens, 1)
    return num_experts * (counts / counts.sum().clamp(min=1) * score_share).sum()


def z_loss(logits: Tensor) -> Tensor:
    """ST-MoE's loss, which keeps the logits small."""
    return logits.logsumexp(-1).square().sum() / max(logits.shape[0], 1)


def over_capacity(ids: Tensor, num_experts: int, capacity_factor: float) -> Tensor:
    """Which slots of ids [T,k] find their expert full, by Tutel's rule: all first choices queue before any second."""
    tokens, top_k = ids.shape
    capacity = top_k * max(int(capacity_factor * ((tokens + num_experts - 1) // num_experts)), 1)
    queue, slots = ids.T.flatten().sort(stable=True)
    place = torch.arange(tokens * top_k, device=ids.device) - torch.searchsorted(queue, queue)
    late = place >= capacity
    return torch.empty_like(late).scatter_(0, slots, late).view(top_k, tokens).T
