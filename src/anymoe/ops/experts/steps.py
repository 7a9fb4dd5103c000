"""What the experts allocate and launch, forward and backward. R is the number of rows: one a slot, sorted by expert.

Backward needs the input and the pre-activation, and nothing of size [R,H]. It holds one such buffer at a time. With
adapters it also needs each one's `low`: [R,r], the projection's input times `scale * a`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anymoe.activation import IDENTITY, Epilogue
from anymoe.formats.codes import Stack
from anymoe.formats.projection import Projection
from anymoe.operands import MX, Batch, Count, Groups, LowRank, Microscaled, Operand, Rows, Scaled, Shuffled, Sorted
from anymoe.ops.backend import Backend
from anymoe.ops.gemm import Fp8, dialect, product, weight_gradient

Maybe = Tensor | None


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
    fp8: str,
    trains: bool,
) -> tuple[Tensor, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe]:
    """The result and, if it `trains`, what backward needs: the pre-activation, both lows and the fields of `Sorted`."""
    if not (trains or fp8) and (decode := run.decoder_for(ids, gate_up, down)):
        return decode(x, ids, weights, gate_up, down, epilogue), None, None, None, None, None, None, None

    pre, first_low, low, slots, activated = _activate(run, x, ids, gate_up, down, epilogue, rows, fp8, trains, True)
    y = run.combine(_project(run, activated, low, down, slots, dialect(run, fp8)), slots.inverse, weights)
    if pre is None:
        return y, None, None, None, None, None, None, None

    def likely_backward() -> None:
        grads = down_backward(run, y, pre, weights, low, down, slots, epilogue, _likely(down), fp8, bool(fp8), False)
        up_backward(run, *grads[:3], x, first_low, gate_up, slots, _likely(gate_up), fp8)

    run.compile_ahead(likely_backward)
    return y, pre, first_low, low, slots.order, slots.inverse, slots.offsets, slots.tiles


def _likely(projection: Projection) -> Wanted:
    adapted = projection.a is not None
    whole = not adapted and projection.scales is None
    return Wanted(True, whole, whole and projection.bias is not None, adapted, adapted)


def start(
    run: Backend,
    x: Batch,
    ids: Batch,
    weights: Batch,
    gate_up: Projection,
    down: Projection,
    epilogue: Epilogue,
    rows: Count | None,
    fp8: str,
    trains: bool,
) -> tuple[Any, ...]:
    """As much of `forward` as backward needs, with the result unwritten; and then the activation, for `finish`."""
    pre, first_low, low, slots, activated = _activate(run, x, ids, gate_up, down, epilogue, rows, fp8, trains)
    values, planes = activated if isinstance(activated, Shuffled) else (activated, 0)
    return x.new_empty(x.shape), pre, first_low, low, *slots, values, planes


def finish(
    run: Backend,
    y: Batch,
    weights: Batch,
    down: Projection,
    low: Batch | None,
    slots: Sorted,
    values: Batch,
    planes: int,
    fp8: str,
) -> Tensor:
    """Writes the result."""
    activated = Shuffled(values, planes) if planes else values
    return run.combine(_project(run, activated, low, down, slots, dialect(run, fp8)), slots.inverse, weights, y)


def _activate(
    run: Backend,
    x: Tensor,
    ids: Tensor,
    gate_up: Projection,
    down: Projection,
    epilogue: Epilogue,
    rows: int | None,
    fp8: str,
    trains: bool,
    quantizes: bool = False,
) -> tuple[Maybe, Maybe, Maybe, Sorted, Any]:
    """If it `quantizes`, an activation that only a product in MXFP8 will read is written in that form alone."""
    precision, slots = dialect(run, fp8), run.sort(ids, len(down.weight), rows)
    pre = x.new_empty(slots.order.shape[0], gate_up.weight.shape[1]) if trains else None
    first_low = _low(run, slots.rows_of(x), gate_up, slots.groups)
    tokens = _sorted_rows(run, x, slots, gate_up.stack.mT, precision)
    reader = down.stack if precision != MX or (quantizes and down.a is None) else None
    if run.invariant() and down.a is not None:  # its low must not be summed in a reader's order
        reader = None
    activated = _project(run, tokens, first_low, gate_up, slots, precision, epilogue, pre, reader)
    return pre, first_low, _low(run, activated, down, slots.groups), slots, activated


def up(
    run: Backend, x: Batch, ids: Batch, gate_up: Projection, rows: Count | None, fp8: str
) -> tuple[Tensor, Maybe, Tensor, Tensor, Tensor, Tensor]:
    """The half before a caller's own activation, which will read every row: [R,2I], the low, and `Sorted`'s fields."""
    precision, slots = dialect(run, fp8), run.sort(ids, len(gate_up.weight), rows)
    low = _low(run, slots.rows_of(x), gate_up, slots.groups)
    pre = _project(run, _sorted_rows(run, x, slots, gate_up.stack.mT, precision), low, gate_up, slots, precision)
    return run.zero_tail(pre, slots.offsets), low, slots.order, slots.inverse, slots.offsets, slots.tiles


def down(
    run: Backend, activated: Batch, weights: Batch, down: Projection, slots: Sorted, fp8: str
) -> tuple[Tensor, Maybe]:
    """The half after it: the result, and the low."""
    low = _low(run, activated, down, slots.groups)
    return run.combine(_project(run, activated, low, down, slots, dialect(run, fp8)), slots.inverse, weights), low


def _sorted_rows(run: Backend, tokens: Tensor, slots: Sorted, b: Stack, fp8: Fp8) -> Rows:
    """For products like that with b [E,K,N]. The tokens are copied unless a kernel gathers them anyway."""
    count = slots.order.shape[0]
    return slots.rows_of(tokens) if fp8 or run.gathers(tokens, count, b) else run.spread(tokens, slots.inverse, count)


def _low(run: Backend, rows: Rows | Shuffled, projection: Projection, groups: Groups) -> Maybe:
    return None if projection.a is None else run.narrow_rows(rows, projection.a.mT, groups, projection.scale)


def _project(
    run: Backend,
    rows: Rows | Shuffled | Microscaled,
    low: Maybe,
    projection: Projection,
    slots: Sorted,
    fp8: Fp8,
    epilogue: Epilogue = IDENTITY,
    pre: Maybe = None,
    reader: Stack | None = None,
) -> Any:
    """The activation of each row's projection, in the form that its `reader` takes. `pre` gets the projection."""
    term = None if low is None or projection.b is None else LowRank(low, projection.b.mT)
    return product(run, rows, projection.stack.mT, slots.groups, fp8, projection.bias, epilogue, pre, term, reader)


def _low_gradient(run: Backend, grad: Rows, projection: Projection, groups: Groups) -> LowRank | None:
    """The adapter's share of the input's gradient: `scale * grad @ b`, and a."""
    if projection.a is None:
        return None
    return LowRank(run.narrow_rows(grad, projection.b, groups, projection.scale), projection.a)


def down_backward(
    run: Backend,
    grad: Batch,
    pre: Batch,
    weights: Batch,
    low: Batch | None,
    down: Projection,
    slots: Sorted,
    epilogue: Epilogue,
    wanted: Wanted,
    fp8: str,
    quantizes: bool,
    defers: bool,
) -> tuple[Tensor, Maybe, Maybe, Tensor, Maybe, Maybe, Maybe, Maybe]:
    """The gradient of `pre`; if it `quantizes`, the same as two tensors for `up_backward`; and those of the rest.

    The two are FP8 bytes and scales or, in MXFP8, the blocks by rows and, if the weights train, by columns. If it
    `defers` the weight's gradient, that product's operand, the weighted activation, comes in its place.
    """
    precision, groups, grad_a, grad_b = dialect(run, fp8), slots.groups, None, None
    at_once = wanted.weight and not defers
    term = _low_gradient(run, slots.rows_of(grad), down, groups)
    if wanted.b and down.b is not None:
        low = run.weigh(low, weights, slots.order, slots.offsets)
        grad_b = run.factor_gradient(low, slots.rows_of(grad), groups, down.b.mT).mT
    rows = _sorted_rows(run, grad, slots, down.stack, precision)
    if precision == MX:
        rows = run.mx_quantize(rows, groups, True, at_once)
    middle = pre, weights, slots, None if down.bias is None else run.bias_dots(grad, down.bias, slots), epilogue
    if not precision and (fused := run.fused_backward_for(rows, down.stack, pre, epilogue)):
        grad_pre, weighted, grad_weights = fused(rows, down.stack, term, *middle)
        q, scales, right = None, None, weighted
    elif precision == MX and quantizes:
        weighted = product(run, rows, down.stack, groups, precision, term=term)  # which the next launch makes of it
        grad_pre, (q, scales, *_), grad_weights, right = run.mx_activation_backward(weighted, *middle, at_once)
    else:
        weighted = product(run, rows, down.stack, groups, precision, term=term)
        grad_pre, scaled, grad_weights = run.activation_backward(weighted, *middle, precision if quantizes else None)
        (q, scales), right = (scaled.values.view(torch.uint8), scaled.scales) if scaled else (None, None), weighted
    if wanted.a and term is not None:
        grad_a = run.factor_gradient(term.rows, weighted, groups, term.factor)
    operand = weighted if wanted.weight else None
    grad_down = weight_gradient(run, rows, right, groups, down.weight, precision) if at_once else operand
    grad_bias = run.group_sums(slots.rows_of(grad), slots.offsets, weights) if wanted.bias else None
    return grad_pre, q, scales, grad_weights, grad_down, grad_bias, grad_a, grad_b


def up_backward(
    run: Backend,
    grad: Batch,
    q: Batch | None,
    scales: Batch | None,
    x: Batch | None,
    low: Batch | None,
    gate_up: Projection,
    slots: Sorted,
    wanted: Wanted,
    fp8: str,
) -> tuple[Maybe, Maybe, Maybe, Maybe, Maybe]:
    """The gradients of x and `gate_up`. x is needed only for those of the weight and of a."""
    precision, groups = dialect(run, fp8), slots.groups
    grad_x = grad_gate_up = grad_a = grad_b = None
    term = _low_gradient(run, grad, gate_up, groups) if wanted.input or wanted.a else None
    if wanted.b and gate_up.b is not None:
        grad_b = run.factor_gradient(low, grad, groups, gate_up.b.mT).mT
    blocks = Microscaled(q, scales, (grad.shape[0], grad.shape[1]), grad.dtype) if precision == MX else None
    if wanted.input:
        operand: Operand | Microscaled = grad
        if blocks and q is not None:
            operand = blocks
        elif precision and q is not None and scales is not None:
            operand = Scaled(q.view(precision), scales, grad.dtype)
        grad_x = run.combine(product(run, operand, gate_up.stack, groups, precision, term=term), slots.inverse)
    if wanted.a and x is not None and term is not None:
        grad_a = run.factor_gradient(term.rows, slots.rows_of(x), groups, term.factor)
    if wanted.weight and x is not None:
        rows = _sorted_rows(run, x, slots, gate_up.stack.mT, precision)
        left = blocks if blocks and scales is not None and scales.numel() else grad
        grad_gate_up = weight_gradient(run, left, rows, groups, gate_up.weight, precision)
    return grad_x, grad_gate_up, run.group_sums(grad, slots.offsets) if wanted.bias else None, grad_a, grad_b
