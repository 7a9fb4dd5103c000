"""The experts' two projections, forward and backward, as sequences of launches. The custom operators wrap these.

Backward needs the input and the pre-activation, and nothing of size [T*k, H]; it holds one such buffer at a time.
A gradient that nobody needs comes back as an empty tensor.
"""

from typing import NamedTuple

from torch import Tensor

from anymoe.activation import Epilogue
from anymoe.formats.codes import Stack
from anymoe.operands import Gathered, Operand
from anymoe.ops.products import Products, empty_weight_gradient


class Plan(NamedTuple):
    """The slots (token, choice) sorted into rows by expert, the skipped ones last. All int32."""

    order: Tensor  # [T*k]: each row's slot. It may be cut short of skipped ones, to T rows at the least
    inverse: Tensor  # [T,k]: each slot's row, or -1 if it is skipped
    offsets: Tensor  # [E + 1]: where each expert's rows start, and where the last one's end

    def rows_of(self, tokens: Tensor) -> Gathered:
        return Gathered(tokens, self.order, self.inverse)


def up(
    mm: Products, plan: Plan, x: Tensor, gate_up: Stack, bias: Tensor | None, epilogue: Epilogue, pre: Tensor | None
) -> Tensor:
    """The activation of each row. The pre-activation goes to `pre`, if that is given."""
    b = gate_up.mT
    return mm.run.ragged_rows_activated(mm.routed(plan.rows_of(x), b), mm.stack(b), plan.offsets, bias, epilogue, pre)


def down(mm: Products, plan: Plan, activated: Tensor, weights: Tensor, stack: Stack, bias: Tensor | None) -> Tensor:
    """The weighted sum of each token's experts."""
    rows = mm.run.ragged_rows(mm.rows(activated), mm.stack(stack.mT), plan.offsets, bias)
    return mm.run.combine(rows, plan.inverse, weights)


def down_backward(
    mm: Products,
    plan: Plan,
    grad: Tensor,
    pre: Tensor,
    weights: Tensor,
    stack: Stack,
    bias: Tensor | None,
    epilogue: Epilogue,
    needs_stack: bool,
    needs_bias: bool,
    quantizes: bool = False,
) -> tuple[Operand, Tensor, Tensor, Tensor, Tensor]:
    """The gradient of `pre` as the next GEMM's operand, in FP8 if it `quantizes`; then the four inputs' gradients."""
    run, (order, inverse, offsets) = mm.run, plan
    grad_stack, grad_bias = grad.new_empty(0), grad.new_empty(0)
    rows = mm.routed(plan.rows_of(grad), stack)
    grad_pre, operand, grad_weights, weighted = run.activation_backward(
        run.ragged_rows(rows, mm.stack(stack), offsets),
        pre,
        weights,
        order,
        offsets,
        epilogue,
        mm.fp8 if quantizes else None,
    )
    if not isinstance(rows, Tensor):  # no other product can use FP8 rows, and the bias's cannot gather
        rows = plan.rows_of(grad) if bias is None else run.spread(grad, inverse, len(order))
    if needs_stack and isinstance(stack, Tensor):
        grad_stack = mm.weight_gradient(weighted, rows, offsets, stack.mT).mT
    if bias is not None:  # each weight also multiplied its expert's bias
        grad_weights += run.ragged_rows(rows, bias[:, :, None], offsets)[inverse, 0].where(inverse >= 0, 0)
    if needs_bias:
        grad_bias = run.ragged_reduction(weights.flatten()[order, None].to(grad.dtype), rows, offsets).squeeze(1)
    return operand, grad_pre, grad_weights.to(weights.dtype), grad_stack, grad_bias


def up_backward(
    mm: Products,
    plan: Plan,
    grad: Tensor,
    operand: Operand | None,
    x: Tensor | None,
    gate_up: Stack,
    needs_bias: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of x if `grad` is also given as an operand, that of `gate_up` if x is given, and the bias's."""
    run, (_, inverse, offsets) = mm.run, plan
    grad_x, grad_gate_up, grad_bias = (grad.new_empty(0) for _ in range(3))
    if operand is not None:
        grad_x = run.combine(run.ragged_rows(operand, mm.stack(gate_up), offsets), inverse)
    if x is not None and isinstance(gate_up, Tensor):
        rows, b = plan.rows_of(x), gate_up.mT
        grad_gate_up = mm.weight_gradient(rows if mm.fp8 else mm.routed(rows, b), grad, offsets, b).mT
    if needs_bias:
        grad_bias = run.ragged_reduction(grad.new_ones(len(grad), 1), grad, offsets).squeeze(1)
    return grad_x, grad_gate_up, grad_bias


def empty_parameter_gradients(
    grad: Tensor, stack: Tensor, needs_stack: bool, needs_bias: bool
) -> tuple[Tensor, Tensor]:
    """The fake gradients of a projection's weights and bias."""
    grad_stack = empty_weight_gradient(stack.mT).mT if needs_stack else grad.new_empty(0)
    return grad_stack, grad.new_empty(stack.shape[:2] if needs_bias else (0,))


def needed(grads: tuple[Tensor, ...], needs: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
    """What autograd expects for all of an operator's inputs, from the gradients of its first ones."""
    return tuple(grads[place] if wanted else None for place, wanted in enumerate(needs))
