"""The custom operators behind `anymoe.experts`: a sort and two projections when training, one operator otherwise.

Autograd keeps the input and the pre-activation, and nothing of size [T*k, H]. `project_down` takes the activation that
`project_up` has fused, but its gradient goes straight to the pre-activation. A caller's own activation sits between
the two as ordinary autograd, and both then get an empty `activation`. Gradients that nobody needs come back empty.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anymoe.ops import plain
from anymoe.ops.backend import backend
from anymoe.ops.encoding import decode
from anymoe.ops.grouped_mm import empty_weight_gradient, weight_gradient


class Plan(NamedTuple):
    """The slots (token, choice) sorted into rows by expert, the skipped ones last. All int32."""

    order: Tensor  # [T*k]: each row's slot
    inverse: Tensor  # [T,k]: each slot's row, or -1 if it is skipped
    offsets: Tensor  # [E + 1]: where each expert's rows start, and where the last one's end


@torch.library.custom_op("anymoe::experts_forward_only", mutates_args=())
def forward_only(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    gate_up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
) -> Tensor:
    """The path is chosen in here, where torch.compile does not specialise on the token count."""
    epilogue = decode(activation)
    with backend(x) as run:
        if run is not plain and run.few_rows_pay(ids.numel(), len(down)):
            return run.few_rows_experts(x, ids, weights, gate_up, gate_up_bias, down, down_bias, epilogue)
        _, inverse, offsets = run.sort(ids, len(down))
        activated = run.ragged_rows_activated(run.spread(x, inverse), gate_up.mT, offsets, gate_up_bias, epilogue)
        return run.combine(run.ragged_rows(activated, down.mT, offsets, down_bias), inverse, weights)


@forward_only.register_fake
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("anymoe::sort", mutates_args=())
def sort(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    with backend(ids) as run:
        return run.sort(ids, experts)


@sort.register_fake
def _(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    inverse = ids.new_empty(ids.shape, dtype=torch.int32)
    return inverse.new_empty(ids.numel()), inverse, inverse.new_empty(experts + 1)


@torch.library.custom_op("anymoe::project_up", mutates_args=())
def project_up(
    x: Tensor, gate_up: Tensor, bias: Tensor | None, inverse: Tensor, offsets: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    """The pre-activation and the activation, by row."""
    with backend(x) as run:
        rows = run.spread(x, inverse)
        if not activation:  # the caller's function will read every row
            return run.zero_tail(run.ragged_rows(rows, gate_up.mT, offsets, bias), offsets), x.new_empty(0)
        pre = x.new_empty(len(rows), gate_up.shape[1])
        return pre, run.ragged_rows_activated(rows, gate_up.mT, offsets, bias, decode(activation), pre)


@project_up.register_fake
def _(
    x: Tensor, gate_up: Tensor, bias: Tensor | None, inverse: Tensor, offsets: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    rows, width = inverse.numel(), gate_up.shape[1]
    activated = (rows, width // (1 + decode(activation).gated)) if activation else (0,)
    return x.new_empty(rows, width), x.new_empty(activated)


@torch.library.custom_op("anymoe::project_up_backward", mutates_args=())
def _up_backward(
    grad: Tensor, x: Tensor | None, gate_up: Tensor, inverse: Tensor, offsets: Tensor, needs_x: bool, needs_bias: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """x is given only if `gate_up` needs its gradient."""
    grad_x, grad_gate_up, grad_bias = (grad.new_empty(0) for _ in range(3))
    with backend(grad) as run:
        if needs_x:
            grad_x = run.combine(run.ragged_rows(grad, gate_up, offsets), inverse)
        if x is not None:
            grad_gate_up = weight_gradient(run, run.spread(x, inverse), grad, offsets, gate_up.mT).mT
        if needs_bias:
            grad_bias = run.ragged_reduction(grad.new_ones(len(grad), 1), grad, offsets).squeeze(1)
    return grad_x, grad_gate_up, grad_bias


@_up_backward.register_fake
def _(
    grad: Tensor, x: Tensor | None, gate_up: Tensor, inverse: Tensor, offsets: Tensor, needs_x: bool, needs_bias: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        grad.new_empty((inverse.shape[0], gate_up.shape[2]) if needs_x else (0,)),
        grad.new_empty(0) if x is None else empty_weight_gradient(gate_up.mT).mT,
        grad.new_empty(gate_up.shape[:2] if needs_bias else (0,)),
    )


def _save_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, gate_up, _, inverse, offsets, _ = inputs
    ctx.save_for_backward(x if gate_up.requires_grad else None, gate_up, inverse, offsets)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate_up(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad[:3]
    x, gate_up, inverse, offsets = ctx.saved_tensors
    grads = _up_backward(grad, x, gate_up, inverse, offsets, needs[0], needs[2])
    return *(grad if needed else None for grad, needed in zip(grads, needs, strict=True)), None, None, None


project_up.register_autograd(_differentiate_up, setup_context=_save_up)


@torch.library.custom_op("anymoe::project_down", mutates_args=())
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
) -> Tensor:
    """The weighted sum of each token's experts. `activated` must be the activation of `pre`, and gets no gradient."""
    with backend(pre) as run:
        return run.combine(run.ragged_rows(activated, down.mT, offsets, bias), inverse, weights)


@project_down.register_fake
def _(pre: Tensor, weights: Tensor, down: Tensor, *_: Any) -> Tensor:
    return pre.new_empty(weights.shape[0], down.shape[1])


@torch.library.custom_op("anymoe::project_down_backward", mutates_args=())
def _down_backward(
    grad: Tensor,
    pre: Tensor,
    weights: Tensor,
    down: Tensor,
    bias: Tensor | None,
    order: Tensor,
    inverse: Tensor,
    offsets: Tensor,
    activation: str,
    needs_down: bool,
    needs_bias: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grad_down, grad_bias = grad.new_empty(0), grad.new_empty(0)
    with backend(grad) as run:
        rows = run.spread(grad, inverse)
        grad_pre, grad_weights, weighted = run.activation_backward(
            run.ragged_rows(rows, down, offsets), pre, weights, order, offsets, decode(activation)
        )
        if needs_down:
            grad_down = weight_gradient(run, weighted, rows, offsets, down.mT).mT
        if bias is not None:  # each weight also multiplied its expert's bias
            grad_weights += run.ragged_rows(rows, bias[:, :, None], offsets)[inverse, 0].where(inverse >= 0, 0)
        if needs_bias:
            grad_bias = run.ragged_reduction(weights.flatten()[order, None].to(rows.dtype), rows, offsets).squeeze(1)
    return grad_pre, grad_weights.to(weights.dtype), grad_down, grad_bias


@_down_backward.register_fake
def _(grad: Tensor, pre: Tensor, weights: Tensor, down: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    *_, needs_down, needs_bias = rest
    return (
        pre.new_empty(pre.shape),
        weights.new_empty(weights.shape),
        empty_weight_gradient(down.mT).mT if needs_down else grad.new_empty(0),
        grad.new_empty(down.shape[:2] if needs_bias else (0,)),
    )


def _save_down(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    pre, weights, down, bias, _, *plan, ctx.activation = inputs
    ctx.save_for_backward(pre, weights, down, bias, *plan)


def _differentiate_down(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad[:4]
    grads = _down_backward(grad, *ctx.saved_tensors, ctx.activation, *needs[2:])
    return *(grad if needed else None for grad, needed in zip(grads, needs, strict=True)), *[None] * 5


project_down.register_autograd(_differentiate_down, setup_context=_save_down)
