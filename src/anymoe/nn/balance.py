"""How evenly the experts are loaded: counts, auxiliary losses and capacity. Nothing here waits for the device."""

import torch
from torch import Tensor

from anymoe.private.torch import in_backward, ordinary, watched


def count(ids: Tensor, num_experts: int) -> Tensor:
    """How often each expert is named in ids. `bincount` would read the largest id back to the host."""
    bins = ids.flatten().clamp(-1, num_experts) + 1  # skipped slots fall in the two outer bins
    return bins.new_zeros(num_experts + 2).scatter_add_(0, bins, torch.ones_like(bins))[1:-1]


def add_load(load: Tensor, ids: Tensor, may_skip: bool) -> None:
    """Add to the running counts, unless this is activation checkpointing repeating a forward pass during backward.

    `may_skip` says that there may be ids that name no expert.
    """
    (_add_load if not watched() and ordinary(load) and ordinary(ids) else _add_load_operator)(load, ids, may_skip)


def _add_load(load: Tensor, ids: Tensor, may_skip: bool) -> None:
    if in_backward():
        return
    if may_skip:
        load += count(ids, len(load))
    else:
        load.scatter_(0, ids.flatten(), 1, reduce="add")


# So that compiled code asks `in_backward` each time it runs, not once when it is traced.
_add_load_operator = torch.library.custom_op("anymoe::add_load", _add_load, mutates_args=["load"])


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
