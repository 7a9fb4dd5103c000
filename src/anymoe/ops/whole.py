"""Both projections as one custom operator: for inference, and for training in FP8.

In FP8 the activation's backward kernel hands its quantized result to the next product, which autograd could not carry
from one node to another.
"""

from typing import Any

from torch import Tensor

from anymoe.ops.custom import custom_op
from anymoe.ops.encoding import decode, put_together
from anymoe.ops.experts import steps
from anymoe.ops.experts.steps import Plan
from anymoe.ops.products import products


@custom_op("experts_forward_only")
def forward_only(
    x: Tensor,
    gate_up: Tensor,
    gate_up_bias: Tensor | None,
    weights: Tensor,
    down: Tensor,
    down_bias: Tensor | None,
    ids: Tensor,
    activation: str,
    fp8: bool,
    gate_up_format: str,
    gate_up_scales: Tensor | None,
    gate_up_global_scales: Tensor | None,
    down_format: str,
    down_scales: Tensor | None,
    down_global_scales: Tensor | None,
    rows: int | None = None,
) -> Tensor:
    """The path is chosen in here, where torch.compile does not specialise on the token count."""
    epilogue = decode(activation)
    first = put_together(gate_up, gate_up_format, gate_up_scales, gate_up_global_scales)
    second = put_together(down, down_format, down_scales, down_global_scales)
    with products(x, fp8) as mm:
        if not fp8 and (few := mm.run.few_experts(ids, first, second)):
            return few(x, ids, weights, first, gate_up_bias, second, down_bias, epilogue)
        order, *rest = mm.run.sort(ids, len(down))
        plan = Plan(order[:rows], *rest)
        activated = steps.up(mm, plan, x, first, gate_up_bias, epilogue, None)
        return steps.down(mm, plan, activated, weights, second, down_bias)


@forward_only.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@custom_op("experts_fp8")
def train_fp8(
    x: Tensor,
    gate_up: Tensor,
    gate_up_bias: Tensor | None,
    weights: Tensor,
    down: Tensor,
    down_bias: Tensor | None,
    order: Tensor,
    inverse: Tensor,
    offsets: Tensor,
    activation: str,
) -> tuple[Tensor, Tensor]:
    """The result, and the pre-activation for backward."""
    plan, pre = Plan(order, inverse, offsets), x.new_empty(len(order), gate_up.shape[1])
    with products(x, True) as mm:
        activated = steps.up(mm, plan, x, gate_up, gate_up_bias, decode(activation), pre)
        return steps.down(mm, plan, activated, weights, down, down_bias), pre


@train_fp8.register_fake
def _(x: Tensor, gate_up: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    order = rest[4]
    return x.new_empty(x.shape), x.new_empty(order.shape[0], gate_up.shape[1])


@custom_op("experts_fp8_backward")
def _backward(
    grad: Tensor,
    x: Tensor | None,
    gate_up: Tensor,
    weights: Tensor,
    down: Tensor,
    down_bias: Tensor | None,
    pre: Tensor,
    order: Tensor,
    inverse: Tensor,
    offsets: Tensor,
    activation: str,
    needs: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    plan, epilogue = Plan(order, inverse, offsets), decode(activation)
    with products(grad, True) as mm:
        operand, grad_pre, grad_weights, grad_down, grad_down_bias = steps.down_backward(
            mm, plan, grad, pre, weights, down, down_bias, epilogue, needs[4], needs[5], quantizes=needs[0]
        )
        first = steps.up_backward(mm, plan, grad_pre, operand if needs[0] else None, x, gate_up, needs[2])
    return *first, grad_weights, grad_down, grad_down_bias


@_backward.register_fake
def _(grad: Tensor, x: Tensor | None, gate_up: Tensor, weights: Tensor, down: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    needs = rest[-1]
    return (
        grad.new_empty(grad.shape if needs[0] else (0,)),
        *steps.empty_parameter_gradients(grad, gate_up, *needs[1:3]),
        weights.new_empty(weights.shape),
        *steps.empty_parameter_gradients(grad, down, *needs[4:6]),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, gate_up, _, weights, down, down_bias, *plan, ctx.activation = inputs
    ctx.save_for_backward(x if gate_up.requires_grad else None, gate_up, weights, down, down_bias, output[1], *plan)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    if grad is None:
        return (None,) * len(needs)
    return steps.needed(_backward(grad, *ctx.saved_tensors, ctx.activation, list(needs[:6])), needs)


train_fp8.register_autograd(_differentiate, setup_context=_save)
