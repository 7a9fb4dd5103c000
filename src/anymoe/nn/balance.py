"""How evenly the experts are loaded: counts and auxiliary losses. Nothing here waits for the device."""

import torch
from torch import Tensor

from anymoe.nn.padding import real_tokens, without_padding
from anymoe.private.torch import in_backward, ordinary, watched

BALANCES = ("batch", "sequence", "global", "first_choice", "load_importance")


def count(ids: Tensor, num_experts: int) -> Tensor:
    """[..., E]: how often each expert is named in ids [..., T, k]. `bincount` would read the largest id back."""
    bins = ids.flatten(-2).clamp(-1, num_experts) + 1  # skipped slots fall in the two outer bins
    return bins.new_zeros(*bins.shape[:-1], num_experts + 2).scatter_add_(-1, bins, torch.ones_like(bins))[..., 1:-1]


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


def shares(counts: Tensor) -> Tensor:
    """In fp32. A quotient of integers would have the default dtype, and fp16 cannot count past 65,504."""
    return counts.float() / counts.sum().clamp(min=1)


def balance_loss(scores: Tensor, counts: Tensor, tokens: Tensor | int) -> Tensor:
    """The Switch Transformer's loss: E * sum(share of the choices * share of the score), which is 1 when even.

    Here and below, a token's scores add up to 1, and those of padding are 0.
    """
    return scores.shape[1] * (shares(counts) * (scores.sum(0) / tokens)).sum()


def sequence_loss(scores: Tensor, ids: Tensor, mask: Tensor | None) -> Tensor:
    """DeepSeek's: the mean of `balance_loss` over the sequences that have tokens. [B,S,E], [B,S,k] and [B,S]."""
    sequences, length, num_experts = scores.shape
    counts = count(ids, num_experts)
    lengths = ids.new_full((sequences,), length) if mask is None else mask.sum(1)
    each = (counts * scores.sum(1)).sum(1) / (counts.sum(1) * lengths).clamp(min=1)
    return num_experts * each.sum() / lengths.count_nonzero().clamp(min=1)


def load_importance_loss(scores: Tensor, threshold: Tensor, noise: float, mask: Tensor | None) -> Tensor:
    """Tutel's form of V-MoE's loss, for the scores without noise and each token's last chosen logit [T,1] with it."""

    def unevenness(totals: Tensor) -> Tensor:
        return totals.var(correction=min(len(totals) - 1, 1)) / (totals.mean().square() + 1e-10)

    chances = without_padding(torch.special.ndtr((scores - threshold) / noise), mask)
    return (unevenness(scores.sum(0)) + unevenness(chances.sum(0))) / 2


def z_loss(logits: Tensor, mask: Tensor | None) -> Tensor:
    """ST-MoE's loss, which keeps the logits small."""
    return without_padding(logits.logsumexp(-1, keepdim=True), mask).square().sum() / real_tokens(logits, mask)
