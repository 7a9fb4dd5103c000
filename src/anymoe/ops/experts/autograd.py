"""The custom operators that `anymoe.experts` trains with: a sort and two projections.

As two nodes, they let autograd free the pre-activation halfway through backward. `project_down` takes the activation
that `project_up` has fused, but its gradient goes straight to the pre-activation. A caller's own activation sits
between the two as ordinary autograd, and both then get an empty `activation`. Packed weights come as their codes, with
the rest of `take_apart` last.
"""

from typing import Any

import torch
from torch import Tensor

from anymoe.ops.custom import custom_op
from anymoe.ops.encoding import decode, put_together
from anymoe.ops.experts import steps
from anymoe.ops.experts.steps import Plan
from anymoe.ops.products import products
from anymoe.ops.rehearsal import rehearse


@custom_op("sort")
def sort(ids: Tensor, experts: int, fp8: bool, rows: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of a `Plan`. This is the first launch, so it is also where a GPU refuses FP8."""
    with products(ids, fp8) as mm:
        order, inverse, offsets = mm.run.sort(ids, experts)
    return order[:rows], inverse, offsets


@sort.register_fake
def _(ids: Tensor, experts: int, fp8: bool, rows: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    inverse = ids.new_empty(ids.shape, dtype=torch.int32)
    return inverse.new_empty(ids.numel() if rows is None else rows), inverse, inverse.new_empty(experts + 1)


@custom_op("project_up")
def project_up(
    x: Tensor,
    gate_up: Tensor,
    bias: Tensor | None,
    order: Tensor,
    inverse: Tensor,
    offsets: Tensor,
    activation: str,
    fp8: bool,
    format: str,
    scales: Tensor | None,
    global_scales: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The pre-activation and the activation, by row."""
    plan, stack = Plan(order, inverse, offsets), put_together(gate_up, format, scales, global_scales)
    with products(x, fp8) as mm:
        if not activation:  # the caller's function will read every row
            pre = mm.run.ragged_rows(mm.routed(plan.rows_of(x), stack.mT), mm.stack(stack.mT), offsets, bias)
            return mm.run.zero_tail(pre, offsets), x.new_empty(0)
        pre, epilogue = x.new_empty(len(order), gate_up.shape[1]), decode(activation)
        rehearse(mm, plan, x, stack, bias, epilogue)
        return pre, steps.up(mm, plan, x, stack, bias, epilogue, pre)


@project_up.register_fake
def _(x: Tensor, gate_up: Tensor, bias: Tensor | None, order: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    activation, rows, width = rest[2], order.shape[0], gate_up.shape[1]
    activated = (rows, width // (1 + decode(activation).gated)) if activation else (0,)
    return x.new_empty(rows, width), x.new_empty(activated)


@custom_op("project_up_backward")
def _up_backward(
    grad: Tensor,
    x: Tensor | None,
    gate_up: Tensor,
    order: Tensor,
    inverse: Tensor,
    offsets: Tensor,
    scales: Tensor | None,
    global_scales: Tensor | None,
    format: str,
    fp8: bool,
    needs_x: bool,
    needs_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    stack = put_together(gate_up, format, scales, global_scales)
    with products(grad, fp8) as mm:
        operand = mm.rows(grad) if needs_x else None
        return steps.up_backward(mm, Plan(order, inverse, offsets), grad, operand, x, stack, needs_bias)


@_up_backward.register_fake
def _(
    grad: Tensor, x: Tensor | None, gate_up: Tensor, order: Tensor, inverse: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    _, scales, global_scales, format, _, needs_x, needs_bias = rest
    hidden = put_together(gate_up, format, scales, global_scales).shape[2]
    grad_x = grad.new_empty((inverse.shape[0], hidden) if needs_x else (0,))
    return grad_x, *steps.empty_parameter_gradients(grad, gate_up, x is not None, needs_bias)


def _save_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, gate_up, _, *plan, _, ctx.fp8, ctx.format, scales, global_scales = inputs
    ctx.save_for_backward(x if gate_up.requires_grad else None, gate_up, *plan, scales, global_scales)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate_up(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    if grad is None:
        return (None,) * len(needs)
    return steps.needed(_up_backward(grad, *ctx.saved_tensors, ctx.format, ctx.fp8, needs[0], needs[2]), needs)


project_up.register_autograd(_differentiate_up, setup_context=_save_up)


@custom_op("project_down")
def project_down(
    pre: Tensor,
    weights: Tensor,
    down: Tensor,
    bias: Tensor | None,
    activated: Tensor,
    order: Tensor,
    inverse: Tensor,
    offsets: Tensor,
    activation: str,
    fp8: bool,
    format: str,
    scales: Tensor | None,
    global_scales: Tensor | None,
) -> Tensor:
    """The weighted sum of each token's experts. `activated` must be the activation of `pre`, and gets no gradient."""
    stack = put_together(down, format, scales, global_scales)
    with products(pre, fp8) as mm:
        return steps.down(mm, Plan(order, inverse, offsets), activated, weights, stack, bias)


@project_down.register_fake
def _(pre: Tensor, weights: Tensor, down: Tensor, *_: Any) -> Tensor:
    return pre.new_empty(weights.shape[0], down.shape[1])


@custom_op("project_down_backward")
def _down_backward(
    grad: Tensor,
    pre: Tensor,
    weights: Tensor,
    down: Tensor,
    bias: Tensor | None,
    order: Tensor,
    inverse: Tensor,
    offsets: Tensor,
    scales: Tensor | None,
    global_scales: Tensor | None,
    format: str,
    activation: str,
    fp8: bool,
    needs_down: bool,
    needs_bias: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    plan, epilogue = Plan(order, inverse, offsets), decode(activation)
    stack = put_together(down, format, scales, global_scales)
    with products(grad, fp8) as mm:
        return steps.down_backward(mm, plan, grad, pre, weights, stack, bias, epilogue, needs_down, needs_bias)[1:]


@_down_backward.register_fake
def _(grad: Tensor, pre: Tensor, weights: Tensor, down: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return (
        pre.new_empty(pre.shape),
        weights.new_empty(weights.shape),
        *steps.empty_parameter_gradients(grad, down, *rest[-2:]),
    )


def _save_down(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    pre, weights, down, bias, _, *plan, ctx.activation, ctx.fp8, ctx.format, scales, global_scales = inputs
    ctx.save_for_backward(pre, weights, down, bias, *plan, scales, global_scales)


def _differentiate_down(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    grads = _down_backward(grad, *ctx.saved_tensors, ctx.format, ctx.activation, ctx.fp8, *needs[2:4])
    return steps.needed(grads, needs)


project_down.register_autograd(_differentiate_down, setup_context=_save_down)
