"""A dense product with packed weights."""

from typing import Any

from torch import Tensor

from anymoe.formats import Packed
from anymoe.formats.codes import Codes
from anymoe.ops.arguments import FLOATS, autocast, check_stack, check_tensor
from anymoe.ops.backend import backend
from anymoe.ops.custom import custom_op


def packed_linear(x: Tensor, weight: Packed, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for x [..., K] and weight [1,N,K]. The weight gets no gradient."""
    x = autocast(x)
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    check_tensor("x", rows, ("rows", "K"), FLOATS)
    check_stack("weight", weight, (1, "N", rows.shape[1]), rows)
    y = _linear(rows, *weight.as_codes()).view(*x.shape[:-1], weight.shape[1])
    return y if bias is None else y + autocast(bias)


@custom_op("packed_linear")
def _linear(
    x: Tensor, format: str, codes: Tensor, scales: Tensor, global_scales: Tensor | None, transposed: bool
) -> Tensor:
    with backend(x) as run:
        return run.packed_linear(x, Codes(format, codes, scales, global_scales, transposed))


@_linear.register_fake
def _(x: Tensor, *weight: Any) -> Tensor:
    return x.new_empty(x.shape[0], Codes(*weight).shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.format, *tensors, ctx.transposed = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _linear(grad, ctx.format, *ctx.saved_tensors, not ctx.transposed), *[None] * 5


_linear.register_autograd(_differentiate, setup_context=_save)
