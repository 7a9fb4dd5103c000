"""Each launcher of `anymoe.kernels` in plain PyTorch, under the same name: the path that CPU tensors take.

Products are written with `out=`, which also keeps autocast from changing their dtype.
"""

import itertools
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from anymoe.activation import Epilogue
from anymoe.formats.codes import Codes, decode
from anymoe.ops.plain_norm import norm, norm_backward  # noqa: F401
from anymoe.scaled import DIALECTS, SMALLEST_AMAX, Operand, Scaled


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


def _groups(offsets: Tensor) -> list[tuple[int, slice]]:
    """The groups that have rows."""
    bounds = itertools.pairwise(offsets.tolist())
    return [(group, slice(start, end)) for group, (start, end) in enumerate(bounds) if end > start]


def fp8_dtypes() -> list[torch.dtype]:
    return list(DIALECTS.values())


def _quantize(x: Tensor, dim: int, fp8: torch.dtype, power_of_two: bool) -> tuple[Tensor, Tensor]:
    amax = x.abs().amax(dim, keepdim=True).float() if x.shape[dim] else x.float().sum(dim, keepdim=True)
    multiplier = torch.full_like(amax, torch.finfo(fp8).max) / amax.clamp(min=SMALLEST_AMAX)
    if power_of_two:
        multiplier = (multiplier.view(torch.int32) & 0x7F800000).view(torch.float32).where(~amax.isnan(), amax)
    return (x.float() * multiplier).to(fp8), multiplier.reciprocal().squeeze(dim)


def quantize_rows(
    x: Tensor, fp8: torch.dtype, power_of_two: bool = False, inverse: Tensor | None = None, count: int | None = None
) -> Scaled:
    rows = x.contiguous() if inverse is None else spread(x, inverse, count)
    return Scaled(*_quantize(rows, 1, fp8, power_of_two), x.dtype)


def quantize_groups(x: Tensor, offsets: Tensor, fp8: torch.dtype, power_of_two: bool = False) -> Scaled:
    q = x.new_zeros(x.T.shape, dtype=fp8).T
    scales = x.new_empty(len(offsets) - 1, x.shape[1], dtype=torch.float32)
    for group, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
        q[start:end], scales[group] = _quantize(x[start:end], 0, fp8, power_of_two)
    return Scaled(q, scales, x.dtype)


def _scaled_rows(a: Scaled, b: Scaled, offsets: Tensor, bias: Tensor | None) -> Tensor:
    c = a.scales.new_zeros(len(a.values), b.values.shape[2])
    for group, rows in _groups(offsets):
        torch.mm(a.values[rows].float(), b.values[group].float(), out=c[rows])
        c[rows] = c[rows] * a.scales[rows, None] * b.scales[group] + (0 if bias is None else bias[group])
    return c.to(a.dtype)


def ragged_rows(a: Operand, b: Operand | Codes, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
    if isinstance(a, Scaled) or isinstance(b, Scaled):
        return _scaled_rows(cast(Scaled, a), cast(Scaled, b), offsets, bias)
    c = a.new_zeros(len(a), b.shape[2])
    for group, rows in _groups(offsets):
        weights = decode(b.experts(group, group + 1), a.dtype)[0] if isinstance(b, Codes) else b[group]
        if bias is None:
            torch.mm(a[rows], weights, out=c[rows])
        else:
            torch.addmm(bias[group], a[rows], weights, out=c[rows])
    return c


def packed_linear(x: Tensor, weight: Codes) -> Tensor:
    return torch.mm(x, decode(weight, x.dtype)[0].T, out=x.new_empty(len(x), weight.shape[1]))


def ragged_reduction(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    c = a.new_zeros(len(offsets) - 1, a.shape[1], b.shape[1])
    for group, rows in _groups(offsets):
        torch.mm(a[rows].T, b[rows], out=c[group])
    return c


def ragged_reduction_fp8(
    a: Tensor, a_order: Tensor | None, b: Tensor, b_order: Tensor | None, offsets: Tensor, fp8: torch.dtype
) -> Tensor:
    left, right = (
        quantize_groups(x if order is None or not len(x) else x[order // (len(order) // len(x))], offsets, fp8)
        for x, order in ((a, a_order), (b, b_order))
    )
    c = ragged_reduction(left.values.float(), right.values.float(), offsets)
    return (c * left.scales[:, :, None] * right.scales[:, None, :]).to(a.dtype)


def zero_tail(c: Tensor, offsets: Tensor) -> Tensor:
    c[int(offsets[-1]) :] = 0
    return c


def _gate_and_up(pre: Tensor, epilogue: Epilogue) -> tuple[Tensor, Tensor]:
    half = pre.shape[1] // 2
    gate, up = pre.unflatten(1, (half, 2)).unbind(2) if epilogue.interleaved else pre.split([half, half], 1)
    return gate, up


def _gate_term(x: Tensor, epilogue: Epilogue) -> Tensor:
    if epilogue.limit:
        x = x.clamp(max=epilogue.limit)
    match epilogue.function:
        case "silu":
            return F.silu(x) if epilogue.alpha == 1 else x * torch.sigmoid(epilogue.alpha * x)
        case "gelu" | "gelu_tanh":
            return F.gelu(x, approximate="none" if epilogue.function == "gelu" else "tanh")
        case "relu":
            return x.relu()
        case "relu2":
            return x.relu().square()
    return x


def _gate_backward(grad: Tensor, x: Tensor, epilogue: Epilogue) -> Tensor:
    grad = grad.masked_fill(x > (epilogue.limit or torch.inf), 0)
    match epilogue.function:
        case "silu":
            return torch.ops.aten.silu_backward(grad, epilogue.alpha * x)
        case "gelu" | "gelu_tanh":
            return torch.ops.aten.gelu_backward(grad, x, approximate="none" if epilogue.function == "gelu" else "tanh")
        case "relu":
            return grad * (x > 0)
        case "relu2":
            return grad * 2 * x.relu()
    return grad


def _up_term(x: Tensor, epilogue: Epilogue) -> Tensor:
    if epilogue.limit:
        x = x.clamp(-epilogue.limit, epilogue.limit)
    return x + epilogue.up_offset if epilogue.up_offset else x


def activate(pre: Tensor, epilogue: Epilogue) -> Tensor:
    if not epilogue.gated:
        return _gate_term(pre, epilogue)
    gate, up = _gate_and_up(pre, epilogue)
    return _gate_term(gate, epilogue) * _up_term(up, epilogue)


def ragged_rows_activated(
    a: Operand, b: Operand | Codes, offsets: Tensor, bias: Tensor | None, epilogue: Epilogue, pre: Tensor | None = None
) -> Tensor:
    c = ragged_rows(a, b, offsets, bias)
    if pre is not None:
        pre.copy_(c)
    return activate(c.float(), epilogue).to(c.dtype)


def activation_backward(
    grad: Tensor,
    pre: Tensor,
    weights: Tensor,
    order: Tensor,
    offsets: Tensor,
    epilogue: Epilogue,
    fp8: torch.dtype | None = None,
) -> tuple[Tensor, Operand, Tensor, Tensor]:
    used = int(offsets[-1])
    slots, g, x = order[:used], grad[:used].float(), pre[:used].float()
    weight = weights.flatten()[slots, None].float()
    grad_pre = pre.new_zeros(pre.shape)
    if epilogue.gated:
        (gate, up), (grad_gate, grad_up) = _gate_and_up(x, epilogue), _gate_and_up(grad_pre[:used], epilogue)
        left, right = _gate_term(gate, epilogue), _up_term(up, epilogue)
        grad_gate.copy_(_gate_backward(weight * g * right, gate, epilogue))
        grad_up.copy_((weight * g * left).masked_fill(up.abs() > (epilogue.limit or torch.inf), 0))
        value = left * right
    else:
        grad_pre[:used] = _gate_backward(weight * g, x, epilogue)
        value = _gate_term(x, epilogue)
    grad_weights = weight.new_zeros(weights.shape)
    grad_weights.view(-1)[slots] = (g * value).sum(1)
    grad[:used] = weight * value
    return grad_pre, quantize_rows(grad_pre, fp8) if fp8 else grad_pre, grad_weights, grad
