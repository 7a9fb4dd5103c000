"""The products. They are written with `out=`, which also keeps autocast from changing their dtype."""

import itertools
import warnings
from typing import Any, cast

import torch
from torch import Tensor

from anymoe.activation import IDENTITY, Epilogue
from anymoe.formats.codes import Codes, Stack, decode
from anymoe.invariance import is_invariant
from anymoe.operands import Groups, LowRank, Microscaled, Rows, Scaled, Sorted
from anymoe.ops.plain.activation import activate
from anymoe.ops.plain.mx import mx_dequantize, mx_quantize, rounded
from anymoe.ops.plain.quantize import quantize_groups
from anymoe.ops.plain.routing import copied


def gathers(tokens: Tensor, rows: int, b: Stack) -> bool:
    return False


def invariant() -> bool:
    if is_invariant():
        warnings.warn("batch_invariant holds on a GPU alone: PyTorch's own products depend on the batch", stacklevel=1)
    return False


def dense(x: Tensor, weight: Tensor, fp32: bool) -> Tensor:
    x, weight = (x.float(), weight.float()) if fp32 else (x, weight)
    return torch.mm(x, weight.T, out=x.new_empty(len(x), len(weight)))


def decoder_for(ids: Tensor, gate_up: Any, down: Any) -> None:
    """Few tokens take the same steps as many."""


def compile_ahead(step: object) -> None:
    """There is nothing to compile."""


def _groups(offsets: Tensor) -> list[tuple[int, slice]]:
    """The groups that have rows."""
    bounds = itertools.pairwise(offsets.tolist())
    return [(group, slice(start, end)) for group, (start, end) in enumerate(bounds) if end > start]


def _scaled_rows(a: Scaled, b: Scaled, offsets: Tensor, bias: Tensor | None) -> Tensor:
    c = a.scales.new_zeros(len(a.values), b.values.shape[2])
    for group, rows in _groups(offsets):
        torch.mm(a.values[rows].float(), b.values[group].float(), out=c[rows])
        c[rows] = c[rows] * a.scales[rows, None] * b.scales[group] + (0 if bias is None else bias[group])
    return c.to(a.dtype)


def _microscaled_rows(a: Microscaled, b: Tensor, offsets: Tensor, bias: Tensor | None, start: Tensor | None) -> Tensor:
    x = mx_dequantize(a, Groups(offsets), False)
    c = x.new_zeros(a.shape[0], b.shape[2]) if start is None else start
    for group, rows in _groups(offsets):
        torch.addmm(c[rows] + (0 if bias is None else bias[group]), x[rows], rounded(b[group]), out=c[rows])
    return c.to(a.dtype)


def _product(
    a: Tensor | Scaled | Microscaled,
    b: Stack | Scaled,
    offsets: Tensor,
    bias: Tensor | None,
    start: Tensor | None = None,
) -> Tensor:
    """The sum begins at `start`, which is in fp32."""
    if isinstance(a, Microscaled):
        return _microscaled_rows(a, cast(Tensor, b), offsets, bias, start)
    if isinstance(a, Scaled) or isinstance(b, Scaled):
        c = _scaled_rows(cast(Scaled, a), cast(Scaled, b), offsets, bias)
        return c if start is None else c.add_(start)
    c = a.new_zeros(len(a), b.shape[2])
    for group, rows in _groups(offsets):
        weights = decode(b.experts(group, 1), a.dtype)[0] if isinstance(b, Codes) else b[group]
        if start is not None:
            begun = start[rows] if bias is None else start[rows] + bias[group]
            c[rows] = torch.addmm(begun, a[rows].float(), weights.float(), out=begun)
        elif bias is None:
            torch.mm(a[rows], weights, out=c[rows])
        else:
            torch.addmm(bias[group], a[rows], weights, out=c[rows])
    return c


def ragged_rows(
    a: Tensor | Scaled | Microscaled,
    b: Stack | Scaled,
    groups: Groups,
    bias: Tensor | None = None,
    epilogue: Epilogue = IDENTITY,
    c: Tensor | None = None,
    term: LowRank | None = None,
) -> Tensor:
    if term is None:
        product = _product(a, b, groups.offsets, bias)
    else:  # one sum, rounded once, as the kernels have it
        low, factor = term
        further = _product(low[:, : factor.shape[1]].float(), factor.to(low.dtype).float(), groups.offsets, None)
        product = _product(a, b, groups.offsets, bias, further)
    c = product if c is None else c.copy_(product)
    return c if epilogue == IDENTITY else activate(c.float(), epilogue).to(c.dtype)


def mx_rows(a: Microscaled, b: Tensor, groups: Groups, *rest: Any, quantizes: bool = False) -> Tensor | Microscaled:
    result = ragged_rows(a, b, groups, *rest)
    return mx_quantize(result, groups, True, False) if quantizes else result


def packed_rows(*arguments: Any) -> Tensor:
    """The last names the result's reader, which here takes it as it is."""
    return ragged_rows(*arguments[:-1])


def packed_linear(x: Tensor, weight: Codes) -> Tensor:
    return torch.mm(x, decode(weight, x.dtype)[0].T, out=x.new_empty(len(x), weight.shape[1]))


def ragged_reduction(a: Tensor, b: Tensor, groups: Groups) -> Tensor:
    c = a.new_zeros(len(groups.offsets) - 1, a.shape[1], b.shape[1])
    for group, rows in _groups(groups.offsets):
        torch.mm(a[rows].T, b[rows], out=c[group])
    return c


def ragged_reduction_fp8(a: Rows, b: Rows, groups: Groups, fp8: torch.dtype) -> Tensor:
    left, right = (quantize_groups(copied(x), groups, fp8) for x in (a, b))
    c = ragged_reduction(left.values.float(), right.values.float(), groups)
    return (c * left.scales[:, :, None] * right.scales[:, None, :]).to(left.dtype)


def mx_reduction(a: Microscaled, b: Microscaled, groups: Groups) -> Tensor:
    return ragged_reduction(mx_dequantize(a, groups, True), mx_dequantize(b, groups, True), groups).to(a.dtype)


def group_sums(rows: Rows, offsets: Tensor, weights: Tensor | None = None) -> Tensor:
    x = copied(rows)
    terms = (
        x.float() if weights is None or isinstance(rows, Tensor) else weights.flatten()[rows.order, None] * x.float()
    )
    return torch.stack([terms[start:end].sum(0) for start, end in itertools.pairwise(offsets.tolist())]).to(x.dtype)


def bias_dots(grad: Tensor, bias: Tensor, slots: Sorted) -> Tensor:
    dots, top_k = grad.new_zeros(slots.inverse.shape, dtype=torch.float32), slots.inverse.shape[1]
    for group, rows in _groups(slots.offsets):
        dots.view(-1)[slots.order[rows]] = (grad[slots.order[rows] // top_k].float() * bias[group].float()).sum(1)
    return dots


def zero_tail(c: Tensor, offsets: Tensor) -> Tensor:
    c[int(offsets[-1]) :] = 0
    return c
