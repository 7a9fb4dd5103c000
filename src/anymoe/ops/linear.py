"""A dense product with packed weights."""

from typing import Any

from torch import Tensor

from anymoe.formats import Packed
from anymoe.formats.codes import Codes
from anymoe.operands import Batch
from anymoe.ops.arguments import FLOATS, autocast, check_stack, check_tensor
from anymoe.ops.backend import Backend
from anymoe.ops.custom import custom_op


def packed_linear(x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for x [..., K] and weight [1,N,K]. The weight gets no gradient."""
    x = autocast(x)
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    y = _linear(rows, *weight.as_codes()).view(*x.shape[:-1], weight.shape[1])
    return y if bias is None else y + autocast(bias)


def _check(x: Tensor, weight: Codes) -> None:
    check_tensor("x", x, ("rows", "K"), FLOATS)
    check_stack("weight", weight, (1, "N", x.shape[1]), x)


@custom_op("packed_linear", _check)
def _linear(run: Backend, x: Batch, weight: Codes) -> Tensor:
    return run.packed_linear(x, weight)


_linear.register_fake(lambda x, weight: x.new_empty(x.shape[0], weight.shape[1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.format, *tensors, ctx.transposed = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _linear(grad, ctx.format, *ctx.saved_tensors, not ctx.transposed), *[None] * 5


_linear.register_autograd(_differentiate, setup_context=_save)
