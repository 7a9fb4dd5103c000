"""The experts' steps as operators: their fake forms, and their autograd nodes.

`whole` is the one node of every fused activation. A caller's own activation runs as ordinary autograd between `up` and
`down`, which share its two backward steps.
"""

from typing import Any

import torch
from torch import Tensor

from anymoe.activation import IDENTITY, Epilogue
from anymoe.operands import Sorted, empty_sorted
from anymoe.ops.custom import custom_op
from anymoe.ops.experts import steps
from anymoe.ops.experts.checks import check_step
from anymoe.ops.experts.steps import Maybe, Projection, Wanted
from anymoe.ops.gemm import empty_weight_gradient
from anymoe.private.torch import free_saved_tensors

whole = custom_op("experts", check_step)(steps.forward)
up = custom_op("experts_up")(steps.up)
down = custom_op("experts_down")(steps.down)
_up_backward = custom_op("experts_up_backward")(steps.up_backward)
_down_backward = custom_op("experts_down_backward")(steps.down_backward)


@whole.register_fake
def _(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Projection, *rest: Any) -> tuple[Maybe, ...]:
    *_, rows, _, trains = rest
    return x.new_empty(x.shape), *(_empty_up(x, ids, gate_up, rows) if trains else [None] * 5)


def _empty_up(x: Tensor, ids: Tensor, gate_up: Projection, rows: int | None, *_: Any) -> tuple[Tensor, ...]:
    slots = empty_sorted(ids, gate_up.weight.shape[0], rows)
    return x.new_empty(slots.order.shape[0], gate_up.weight.shape[1]), *slots


up.register_fake(_empty_up)
down.register_fake(lambda activated, weights, down, *_: activated.new_empty(weights.shape[0], down.weight.shape[1]))


def _empty_gradients(like: Tensor, projection: Projection, wanted: Wanted) -> list[Maybe]:
    pairs = zip((projection.weight, projection.a, projection.b), (wanted.weight, wanted.a, wanted.b), strict=True)
    weight, a, b = (empty_weight_gradient(w) if needed and w is not None else None for w, needed in pairs)
    return [weight, like.new_empty(projection.weight.shape[:2]) if wanted.bias else None, a, b]


@_down_backward.register_fake
def _(grad: Tensor, pre: Tensor, weights: Tensor, down: Projection, *rest: Any) -> tuple[Maybe, ...]:
    *_, wanted, _, quantizes = rest
    scaled = pre.new_empty(pre.shape, dtype=torch.uint8), pre.new_empty(pre.shape[0], dtype=torch.float32)
    first = pre.new_empty(pre.shape), *(scaled if quantizes else (None, None)), weights.new_empty(weights.shape)
    return *first, *_empty_gradients(grad, down, wanted)


@_up_backward.register_fake
def _(grad: Tensor, q: Any, scales: Any, x: Any, gate_up: Projection, slots: Sorted, *rest: Any) -> tuple[Maybe, ...]:
    grad_x = grad.new_empty(slots.inverse.shape[0], gate_up.stack.shape[2]) if rest[0].input else None
    return grad_x, *_empty_gradients(grad, gate_up, rest[0])


def _kept_for_up(x: Tensor, gate_up: Projection) -> tuple[Maybe, ...]:
    """x only if a weight's gradient needs it, and never the bias."""
    weight, _, a, b, *packing, _ = gate_up
    needs_x = any(tensor is not None and tensor.requires_grad for tensor in (weight, a, b))
    return x if needs_x else None, weight, None, a, b, *packing


def _only(needs: tuple[bool, ...], *grads: Maybe) -> tuple[Maybe, ...]:
    """What autograd expects for all of an operator's inputs, from the gradients of its first ones."""
    return tuple([grads[place] if wanted else None for place, wanted in enumerate(needs)])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, _, weights = inputs[:3]
    gate_up, down, (_, pre, *slots) = Projection(*inputs[3:10]), Projection(*inputs[10:17]), output
    ctx.formats, ctx.epilogue, ctx.fp8 = (gate_up.format, down.format), Epilogue(*inputs[17:-3]), inputs[-2]
    ctx.save_for_backward(pre, weights, *down[:-1], *slots, *_kept_for_up(x, gate_up))
    ctx.mark_non_differentiable(pre)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Maybe, *_: None) -> tuple[Maybe, ...]:
    needs, fp8 = ctx.needs_input_grad, ctx.fp8
    if grad is None:
        return (None,) * len(needs)
    pre, *saved = ctx.saved_tensors
    free_saved_tensors(ctx)
    for_down, slots, for_up, quantizes = saved[:7], saved[7:11], saved[11:], fp8 and needs[0]
    grad_pre, q, scales, grad_weights, *of_down = _down_backward(
        grad, pre, *for_down, ctx.formats[1], *slots, *ctx.epilogue, True, *needs[10:14], fp8, quantizes
    )
    del pre  # halfway through, which lowers the peak
    grad_x, of_gate_up = None, [None] * 4
    if any(wanted := (needs[0], *needs[3:7])):
        scaled = (q, scales) if quantizes else (None, None)
        grad_x, *of_gate_up = _up_backward(grad_pre, *scaled, *for_up, ctx.formats[0], *slots, *wanted, fp8)
    return _only(needs, grad_x, None, grad_weights, *of_gate_up, None, None, None, *of_down)


def _save_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, _, *gate_up, _, ctx.fp8 = inputs
    ctx.format = gate_up[-1]
    ctx.save_for_backward(*_kept_for_up(x, Projection(*gate_up)), *output[1:])
    ctx.set_materialize_grads(False)


def _backward_up(ctx: Any, grad: Maybe, *_: None) -> tuple[Maybe, ...]:
    needs, saved = ctx.needs_input_grad, ctx.saved_tensors
    if grad is None:
        return (None,) * len(needs)
    grad_x, *rest = _up_backward(grad, None, None, *saved[:7], ctx.format, *saved[7:], needs[0], *needs[2:6], ctx.fp8)
    return _only(needs, grad_x, None, *rest)


def _save_down(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.format, ctx.fp8 = inputs[8], inputs[-1]
    ctx.save_for_backward(*inputs[:8], *inputs[9:-1])


def _backward_down(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
    needs, saved = ctx.needs_input_grad, ctx.saved_tensors
    grads = _down_backward(grad, *saved[:8], ctx.format, *saved[8:], *IDENTITY, True, *needs[2:6], ctx.fp8, False)
    return _only(needs, grads[0], *grads[3:])


whole.register_autograd(_backward, setup_context=_save)
up.register_autograd(_backward_up, setup_context=_save_up)
down.register_autograd(_backward_down, setup_context=_save_down)
