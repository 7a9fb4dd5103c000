"""Choosing experts, and moving rows between token order and expert order."""

import torch
from torch import Tensor


def _ranked(key: Tensor, free: Tensor | None = None) -> Tensor:
    """Indices by falling key, the free ones first. NaN ranks with -inf, and ties go to the lower index."""
    order = key.masked_fill(key.isnan(), -torch.inf).argsort(dim=-1, descending=True, stable=True)
    if free is None:
        return order
    return order.gather(-1, free.gather(-1, order).argsort(dim=-1, descending=True, stable=True))


def route(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    sigmoid: bool,
    renormalize: bool,
    groups: int,
    top_groups: int,
    top2: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    logits = logits.float().contiguous()
    scores = logits.sigmoid() if sigmoid else logits.softmax(1)
    key = scores + bias.float() if bias is not None else scores if groups > 1 else logits
    free = None
    if groups > 1:
        members = key.unflatten(1, (groups, -1))
        merit = members.gather(2, _ranked(members)[..., : 1 + top2]).sum(2)
        kept = torch.zeros_like(merit, dtype=torch.bool).scatter(1, _ranked(merit)[:, :top_groups], True)
        free = kept.repeat_interleave(members.shape[2], 1)
    ids = _ranked(key, free)[:, :top_k].clone(memory_format=torch.contiguous_format)
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return ids, weights * scale


def sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    flat = ids.flatten().long()
    valid = (flat >= 0) & (flat < experts)
    keys, order = flat.where(valid, experts).sort(stable=True)
    inverse = order.argsort().where(valid, -1).view(ids.shape)
    return order.int(), inverse.int(), torch.searchsorted(keys, torch.arange(experts + 1, device=ids.device)).int()


def spread(x: Tensor, inverse: Tensor, count: int | None = None) -> Tensor:
    rows = x.new_empty(inverse.numel() if count is None else count, x.shape[1])
    for row in inverse.T:
        rows[row[row >= 0]] = x[row >= 0]
    return rows


def combine(rows: Tensor, inverse: Tensor, weights: Tensor | None = None) -> Tensor:
    y = rows.new_zeros(len(inverse), rows.shape[1], dtype=torch.float32)
    for choice, row in enumerate(inverse.T):
        term = rows[row].float() if weights is None else rows[row].float() * weights[:, choice, None].float()
        y += term.where(row[:, None] >= 0, 0)
    return y.to(rows.dtype)
