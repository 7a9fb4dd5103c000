"""Choosing experts, and moving rows between token order and expert order."""

import torch
from torch import Tensor

from anymoe.operands import Gathered, Groups, Rows, Sorted, empty_sorted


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


def route_backward(grad: Tensor, logits: Tensor, ids: Tensor, sigmoid: bool, renormalize: bool, scale: float) -> Tensor:
    scores = logits.float().sigmoid() if sigmoid else logits.float().softmax(1)
    chosen, grad = scores.gather(1, ids), grad * scale
    if renormalize:
        total = chosen.sum(1, keepdim=True) + 1e-20
        grad = (grad - (grad * chosen).sum(1, keepdim=True) / total) / total
    grad = torch.zeros_like(scores).scatter(1, ids, grad * chosen)  # the ids are distinct, so nothing adds up
    grad = grad * (1 - scores) if sigmoid else grad - scores * grad.sum(1, keepdim=True)
    return logits.new_empty(logits.shape).copy_(grad)


def sort(ids: Tensor, experts: int, rows: int | None = None) -> Sorted:
    """The products here need no tiles, so those are zeros."""
    flat, result = ids.flatten().long(), empty_sorted(ids, experts, rows)
    valid = (flat >= 0) & (flat < experts)
    keys, order = flat.where(valid, experts).sort(stable=True)
    result.order.copy_(order[:rows])
    result.inverse.copy_(order.argsort().where(valid, -1).view(ids.shape))
    result.offsets.copy_(torch.searchsorted(keys, torch.arange(experts + 1, device=ids.device)))
    result.tiles.zero_()
    return result


def groups_from_ends(ends: Tensor, rows: int) -> Groups:
    offsets = torch.nn.functional.pad(ends.long().clamp(0, rows).cummax(0).values, (1, 0))
    if not torch.equal(offsets[1:], ends.long()):
        group = int((offsets[1:] != ends.long()).nonzero()[0])
        needs = f"a cumulative end from {int(offsets[group])} to {rows}"
        raise ValueError(f"offs[{group}] is {ends[group].item()}, but must be {needs}")
    return Groups(offsets.int())


def spread(x: Tensor, inverse: Tensor, count: int | None = None) -> Tensor:
    rows = x.new_empty(inverse.numel() if count is None else count, x.shape[1])
    for row in inverse.T:
        rows[row[row >= 0]] = x[row >= 0]
    return rows


def copied(rows: Rows) -> Tensor:
    return spread(rows.tokens, rows.inverse, rows.shape[0]) if isinstance(rows, Gathered) else rows


def combine(rows: Tensor, inverse: Tensor, weights: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    y = rows.new_zeros(len(inverse), rows.shape[1], dtype=torch.float32)
    for choice, row in enumerate(inverse.T):
        term = rows[row].float() if weights is None else rows[row].float() * weights[:, choice, None].float()
        y += term.where(row[:, None] >= 0, 0)
    return y.to(rows.dtype) if out is None else out.copy_(y)
