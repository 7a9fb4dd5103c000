"""What the experts allocate and launch, forward and backward. R is the number of rows: one a slot, sorted by expert.

Backward needs the input and the pre-activation, and nothing of size [R,H]. It holds one such buffer at a time.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from anymoe.activation import IDENTITY, Epilogue
from anymoe.formats.codes import Codes, Stack
from anymoe.operands import Batch, Count, Operand, Rows, Scaled, Sorted
from anymoe.ops.backend import Backend
from anymoe.ops.gemm import Fp8, dialect, product, weight_gradient

Maybe = Tensor | None
_NOTHING = None, None, None, None, None


class Projection(NamedTuple):
    """One of the experts' two linear layers. It acts as `stack + b @ a`."""

    weight: Tensor  # [E,out,in], or a packed stack's codes
    bias: Tensor | None
    a: Tensor | None
    b: Tensor | None
    scales: Tensor | None  # the rest of a packed stack
    extra: Tensor | None
    format: str

    @property
    def stack(self) -> Stack:
        return self.weight if self.scales is None else Codes(self.format, self.weight, self.scales, self.extra)


class Wanted(NamedTuple):
    """Which of a projection's gradients to compute."""

    input: bool
    weight: bool
    bias: bool
    a: bool
    b: bool


def forward(
    run: Backend,
    x: Batch,
    ids: Batch,
    weights: Batch,
    gate_up: Projection,
    down: Projection,
    epilogue: Epilogue,
    rows: Count | None,
    fp8: bool,
    trains: bool,
) -> tuple[Tensor, Maybe, Maybe, Maybe, Maybe, Maybe]:
    """The result and, if it `trains`, what backward needs: the pre-activation and the fields of `Sorted`."""
    ordinary = not (trains or fp8) and gate_up.a is None and down.a is None
    if ordinary and (decode := run.decoder_for(ids, gate_up.stack, down.stack)):
        return decode(x, ids, weights, gate_up.stack, gate_up.bias, down.stack, down.bias, epilogue), *_NOTHING

    precision, slots = dialect(run, fp8), run.sort(ids, len(down.weight), rows)
    pre = x.new_empty(slots.order.shape[0], gate_up.weight.shape[1]) if trains else None
    activated = _project(run, _sorted_rows(run, x, slots, gate_up, precision), gate_up, slots, precision, epilogue, pre)
    y = run.combine(_project(run, activated, down, slots, precision), slots.inverse, weights)
    if pre is None:
        return y, *_NOTHING

    def likely_backward() -> None:
        grad_pre, q, scales, *_ = down_backward(run, y, pre, weights, down, slots, epilogue, _likely(down), fp8, fp8)
        up_backward(run, grad_pre, q, scales, x, gate_up, slots, _likely(gate_up), fp8)

    run.compile_ahead(likely_backward)
    return y, pre, slots.order, slots.inverse, slots.offsets, slots.tiles


def _likely(projection: Projection) -> Wanted:
    adapted = projection.a is not None
    whole = not adapted and projection.scales is None
    return Wanted(True, whole, whole and projection.bias is not None, adapted, adapted)


def up(
    run: Backend, x: Batch, ids: Batch, gate_up: Projection, rows: Count | None, fp8: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The half before a caller's own activation, which will read every row: [R,2I], and the fields of `Sorted`."""
    precision, slots = dialect(run, fp8), run.sort(ids, len(gate_up.weight), rows)
    pre = _project(run, _sorted_rows(run, x, slots, gate_up, precision), gate_up, slots, precision)
    return run.zero_tail(pre, slots.offsets), *slots


def down(run: Backend, activated: Batch, weights: Batch, down: Projection, slots: Sorted, fp8: bool) -> Tensor:
    """The half after it."""
    return run.combine(_project(run, activated, down, slots, dialect(run, fp8)), slots.inverse, weights)


def _sorted_rows(run: Backend, tokens: Tensor, slots: Sorted, projection: Projection, fp8: Fp8, dim: int = 1) -> Rows:
    """For products as wide as that `dim` of the stack. The tokens are copied unless a kernel gathers them anyway."""
    count, stack = slots.order.shape[0], projection.stack
    gathers = fp8 or (isinstance(stack, Tensor) and run.gathers(tokens, count // len(stack), stack.shape[dim]))
    return slots.rows_of(tokens) if gathers and projection.a is None else run.spread(tokens, slots.inverse, count)


def _project(
    run: Backend,
    rows: Rows,
    projection: Projection,
    slots: Sorted,
    fp8: Fp8,
    epilogue: Epilogue = IDENTITY,
    pre: Maybe = None,
) -> Tensor:
    """The activation of each row's projection. The projection itself goes to `pre`, if that is given."""
    (_, bias, a, b, *_), stack, groups = projection, projection.stack.mT, slots.groups
    if a is None or b is None:
        return product(run, rows, stack, groups, fp8, bias, epilogue, pre)
    pre = product(run, rows, stack, groups, fp8, bias, IDENTITY, pre)
    return run.ragged_rows(run.ragged_rows(rows, a.mT, groups), b.mT, groups, None, epilogue, pre, adds=True)


def _input_gradient(run: Backend, grad: Operand, low: Maybe, projection: Projection, slots: Sorted, fp8: Fp8) -> Tensor:
    """By row. `low` is `grad @ b`, if there is an adapter."""
    rows = product(run, grad, projection.stack, slots.groups, fp8)
    return rows if low is None else run.ragged_rows(low, projection.a, slots.groups, c=rows, adds=True)


def _parameter_gradients(
    run: Backend, rows: Rows, grad: Rows, low: Maybe, projection: Projection, slots: Sorted, wanted: Wanted, fp8: Fp8
) -> tuple[Maybe, Maybe, Maybe]:
    """Of the weight, a and b, from the projection's input and its result's gradient."""
    (weight, _, a, b, *_), groups, grad_a, grad_b = projection, slots.groups, None, None
    if wanted.a and a is not None and low is not None:
        grad_a = weight_gradient(run, low, rows, groups, a)
    if wanted.b and a is not None and b is not None:
        grad_b = weight_gradient(run, grad, run.ragged_rows(rows, a.mT, groups), groups, b)
    return weight_gradient(run, grad, rows, groups, weight, fp8) if wanted.weight else None, grad_a, grad_b


def down_backward(
    run: Backend,
    grad: Batch,
    pre: Batch,
    weights: Batch,
    down: Projection,
    slots: Sorted,
    epilogue: Epilogue,
    wanted: Wanted,
    fp8: bool,
    quantizes: bool,
) -> tuple[Tensor, Maybe, Maybe, Tensor, Maybe, Maybe, Maybe, Maybe]:
    """The gradient of `pre`; if it `quantizes`, the same as FP8 bytes and scales; and those of `weights` and `down`."""
    precision = dialect(run, fp8)
    rows = _sorted_rows(run, grad, slots, down, precision, dim=2)
    low = None if down.b is None else run.ragged_rows(rows, down.b, slots.groups)
    weighted = _input_gradient(run, rows, low, down, slots, precision)  # which the next launch makes of it
    through_bias = None if down.bias is None else run.bias_dots(grad, down.bias, slots)
    grad_pre, scaled, grad_weights = run.activation_backward(
        weighted, pre, weights, slots, through_bias, epilogue, precision if quantizes else None
    )
    grad_down, grad_a, grad_b = _parameter_gradients(run, weighted, rows, low, down, slots, wanted, precision)
    grad_bias = run.group_sums(slots.rows_of(grad), slots.offsets, weights) if wanted.bias else None
    q, scales = (scaled.values.view(torch.uint8), scaled.scales) if scaled else (None, None)
    return grad_pre, q, scales, grad_weights, grad_down, grad_bias, grad_a, grad_b


def up_backward(
    run: Backend,
    grad: Batch,
    q: Batch | None,
    scales: Batch | None,
    x: Batch | None,
    gate_up: Projection,
    slots: Sorted,
    wanted: Wanted,
    fp8: bool,
) -> tuple[Maybe, Maybe, Maybe, Maybe, Maybe]:
    """The gradients of x and `gate_up`. x is needed only for those of the weight and the adapter."""
    precision, grad_x, grad_gate_up, grad_a, grad_b = dialect(run, fp8), None, None, None, None
    low = None if gate_up.b is None else run.ragged_rows(grad, gate_up.b, slots.groups)
    if wanted.input:
        operand: Operand = grad
        if precision and q is not None and scales is not None:
            operand = Scaled(q.view(precision), scales, grad.dtype)
        grad_x = run.combine(_input_gradient(run, operand, low, gate_up, slots, precision), slots.inverse)
    if x is not None:
        rows = _sorted_rows(run, x, slots, gate_up, precision)
        grad_gate_up, grad_a, grad_b = _parameter_gradients(run, rows, grad, low, gate_up, slots, wanted, precision)
    return grad_x, grad_gate_up, run.group_sums(grad, slots.offsets) if wanted.bias else None, grad_a, grad_b
