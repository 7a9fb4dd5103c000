"""The experts' steps as operators: their fake forms, and their autograd nodes.

`whole` is the one node of every fused activation. A caller's own activation runs as ordinary autograd between `up` and
`down`, which share its two backward steps.
"""

from typing import Any

import torch
from torch import Tensor

from anymoe.activation import IDENTITY, Epilogue
from anymoe.formats.projection import Projection
from anymoe.operands import empty_in_order_of, empty_microscaled, empty_sorted, padded_rank
from anymoe.ops.backend import Step
from anymoe.ops.custom import custom_op
from anymoe.ops.experts import steps
from anymoe.ops.experts.checks import check_step
from anymoe.ops.experts.steps import Maybe, Wanted
from anymoe.ops.gemm import empty_weight_gradient
from anymoe.private.torch import free_saved_tensors

whole = custom_op("experts", check_step)(steps.forward)
up = custom_op("experts_up")(steps.up)
down = custom_op("experts_down")(steps.down)
_up_backward = custom_op("experts_up_backward")(steps.up_backward)
_down_backward = custom_op("experts_down_backward")(steps.down_backward)
_start, _finish = Step(steps.start, check_step), Step(steps.finish)


def empty_low(rows: Tensor, projection: Projection) -> Maybe:
    return None if projection.a is None else rows.new_empty(rows.shape[0], padded_rank(projection.a.shape[1]))


@up.register_fake
def empty_up(x: Tensor, ids: Tensor, gate_up: Projection, rows: int | None, *_: Any) -> tuple[Any, ...]:
    slots = empty_sorted(ids, gate_up.weight.shape[0], rows)
    pre = x.new_empty(slots.order.shape[0], gate_up.weight.shape[1])
    return pre, empty_low(pre, gate_up), *slots


@whole.register_fake
def _(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Projection, down: Projection, *rest: Any) -> tuple[Maybe, ...]:
    *_, rows, _, trains = rest
    pre, low, *slots = empty_up(x, ids, gate_up, rows)
    return x.new_empty(x.shape), *((pre, low, empty_low(pre, down), *slots) if trains else [None] * 7)


@down.register_fake
def _(activated: Tensor, weights: Tensor, down: Projection, *_: Any) -> tuple[Maybe, ...]:
    return activated.new_empty(weights.shape[0], down.weight.shape[1]), empty_low(activated, down)


def empty_gradients(like: Tensor, projection: Projection, wanted: Wanted) -> list[Maybe]:
    weight, _, a, b, *_ = projection
    return [
        empty_weight_gradient(weight) if wanted.weight else None,
        like.new_empty(weight.shape[:2]) if wanted.bias else None,
        empty_in_order_of(a) if wanted.a and a is not None else None,
        empty_in_order_of(b.mT).mT if wanted.b and b is not None else None,
    ]


@_down_backward.register_fake
def _(grad: Tensor, pre: Tensor, weights: Tensor, low: Any, down: Projection, *rest: Any) -> tuple[Maybe, ...]:
    *_, wanted, fp8, quantizes, defers = rest
    assert not defers
    scaled: tuple[Maybe, Maybe]
    if fp8 == "mxfp8":
        scaled = empty_microscaled(pre, pre.shape[0], pre.shape[1], down.weight.shape[0], True, wanted.weight)[:2]
    else:
        scaled = pre.new_empty(pre.shape, dtype=torch.uint8), pre.new_empty(pre.shape[0], dtype=torch.float32)
    first = pre.new_empty(pre.shape), *(scaled if quantizes else (None, None)), weights.new_empty(weights.shape)
    return *first, *empty_gradients(grad, down, wanted)


@_up_backward.register_fake
def _(grad: Tensor, *rest: Any) -> tuple[Maybe, ...]:
    gate_up, slots, wanted = rest[4:7]
    grad_x = grad.new_empty(slots.inverse.shape[0], gate_up.stack.shape[2]) if wanted.input else None
    return grad_x, *empty_gradients(grad, gate_up, wanted)


def _kept(low: Maybe, projection: Projection) -> tuple[Maybe, ...]:
    """The low, and the projection's tensors."""
    return None if projection.a is None else low, *projection[:6]


def _kept_for_up(x: Tensor, low: Maybe, gate_up: Projection) -> tuple[Maybe, ...]:
    """x only if a gradient needs it, and never the bias."""
    needs_x = any(tensor is not None and tensor.requires_grad for tensor in (gate_up.weight, gate_up.a))
    return x if needs_x else None, *_kept(low, Projection(gate_up[0], None, *gate_up[2:]))


def _only(needs: tuple[bool, ...], *grads: Maybe) -> tuple[Maybe, ...]:
    """What autograd expects for all of an operator's inputs, from the gradients of its first ones."""
    return tuple([grads[place] if wanted else None for place, wanted in enumerate(needs)])


def _leave_out(ctx: Any, *outputs: Any) -> None:
    ctx.mark_non_differentiable(*[output for output in outputs if isinstance(output, Tensor)])
    ctx.set_materialize_grads(False)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    (x, _, weights), (_, pre, first_low, low), slots = inputs[:3], output[:4], output[4:8]
    gate_up, down = Projection(*inputs[3:11]), Projection(*inputs[11:19])
    ctx.rests, ctx.epilogue, ctx.fp8 = (gate_up[6:], down[6:]), Epilogue(*inputs[19:-3]), inputs[-2]
    ctx.save_for_backward(pre, weights, *_kept(low, down), *slots, *_kept_for_up(x, first_low, gate_up))
    _leave_out(ctx, pre, first_low, low, *output[8:])


def _backward(ctx: Any, grad: Maybe, *_: None) -> tuple[Maybe, ...]:
    needs, fp8 = ctx.needs_input_grad, ctx.fp8
    if grad is None:
        return (None,) * len(needs)
    pre, *saved = ctx.saved_tensors
    free_saved_tensors(ctx)
    for_down, slots, for_up, quantizes = saved[:8], saved[8:12], saved[12:], bool(fp8) and needs[0]
    grad_pre, q, scales, grad_weights, *of_down = _down_backward(
        grad, pre, *for_down, *ctx.rests[1], *slots, *ctx.epilogue, True, *needs[11:15], fp8, quantizes, False
    )
    del pre  # halfway through, which lowers the peak
    grad_x, of_gate_up = None, [None] * 4
    if any(wanted := (needs[0], *needs[3:7])):
        scaled = (q, scales) if quantizes else (None, None)
        grad_x, *of_gate_up = _up_backward(grad_pre, *scaled, *for_up, *ctx.rests[0], *slots, *wanted, fp8)
    return _only(needs, grad_x, None, grad_weights, *of_gate_up, None, None, None, None, *of_down)


class _Started(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        output = _start(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_backward)


def recomputed(*inputs: Any) -> Tensor:
    """`whole`, for a checkpoint, which ends its second forward pass as soon as the last tensor has been saved.

    The node saves before the down projection has run. Where nothing later needs the experts' result, that never runs.
    """
    y, _, _, *rest = _Started.apply(*inputs)
    with torch.no_grad():
        _finish(y.detach(), inputs[2], *inputs[11:19], *rest, inputs[-2])
    return y


def _save_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, _, *gate_up, _, ctx.fp8 = inputs
    ctx.rest = gate_up[6:]
    ctx.save_for_backward(*_kept_for_up(x, output[1], Projection(*gate_up)), *output[2:])
    _leave_out(ctx, output[1])


def _backward_up(ctx: Any, grad: Maybe, *_: None) -> tuple[Maybe, ...]:
    needs, saved = ctx.needs_input_grad, ctx.saved_tensors
    if grad is None:
        return (None,) * len(needs)
    grad_x, *rest = _up_backward(grad, None, None, *saved[:8], *ctx.rest, *saved[8:], needs[0], *needs[2:6], ctx.fp8)
    return _only(needs, grad_x, None, *rest)


def _save_down(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.rest, ctx.fp8 = inputs[8:10], inputs[-1]
    ctx.save_for_backward(*inputs[:2], *_kept(output[1], Projection(*inputs[2:10])), *inputs[10:-1])
    _leave_out(ctx, output[1])


def _backward_down(ctx: Any, grad: Maybe, _: None) -> tuple[Maybe, ...]:
    needs, saved = ctx.needs_input_grad, ctx.saved_tensors
    if grad is None:
        return (None,) * len(needs)
    grads = _down_backward(grad, *saved[:9], *ctx.rest, *saved[9:], *IDENTITY, True, *needs[2:6], ctx.fp8, False, False)
    return _only(needs, grads[0], *grads[3:])


whole.register_autograd(_backward, setup_context=_save)
up.register_autograd(_backward_up, setup_context=_save_up)
down.register_autograd(_backward_down, setup_context=_save_down)
