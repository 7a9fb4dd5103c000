"""The dense product that `anymoe.batch_invariant` puts in the place of `F.linear`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anymoe.invariance import is_invariant
from anymoe.operands import Batch
from anymoe.ops.arguments import FLOATS, MOST_ROWS, autocast, check_tensor
from anymoe.ops.backend import Backend
from anymoe.ops.custom import custom_op
from anymoe.private.torch import with_side_effects


def dense(input: Tensor, weight: Tensor, bias: Tensor | None = None, fp32: bool = False) -> Tensor:
    """`F.linear`, with its result in `fp32` if so."""
    rows = autocast(input).reshape(input.shape[:-1].numel(), input.shape[-1])
    y = _dense(rows, autocast(weight), fp32).view(*input.shape[:-1], weight.shape[0])
    return y if bias is None else y + autocast(bias)


def linear_in_fp32(x: Tensor, weight: Tensor) -> Tensor:
    """Products of 16-bit numbers are exact in fp32, so our kernel needs no wider copies of them."""
    if is_invariant() and x.dtype == weight.dtype != torch.float64:
        return dense(x, weight, fp32=True)
    return (dense if is_invariant() else F.linear)(x.float(), weight.float())


class _DenseLayers(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (dense if func is F.linear else func)(*args, **kwargs or {})


def call_invariantly(layers: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`layers(x)`. If invariance is asked for, any `F.linear` in it is ours, that of an adapter too."""
    if not is_invariant():
        return layers(x)

    def in_mode() -> Tensor:
        with _DenseLayers():
            return layers(x)

    return with_side_effects(in_mode)


def _check(x: Tensor, weight: Tensor, fp32: bool) -> None:
    check_tensor("x", x, ("rows", "K"), FLOATS)
    check_tensor("weight", weight, ("N", x.shape[1]), (x.dtype,), x)
    if x.shape[0] > MOST_ROWS:
        raise ValueError(f"x has {x.shape[0]} rows, but must have at most {MOST_ROWS}")


@custom_op("dense", _check)
def _dense(run: Backend, x: Batch, weight: Tensor, fp32: bool) -> Tensor:
    return run.dense(x, weight, fp32)


@_dense.register_fake
def _(x: Tensor, weight: Tensor, fp32: bool) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32 if fp32 else x.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(
        *(x if needed else None for x, needed in zip(inputs[:2], ctx.needs_input_grad[1::-1], strict=True))
    )
    ctx.dtype = inputs[0].dtype


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), grad = ctx.saved_tensors, grad.to(ctx.dtype)
    return None if weight is None else grad @ weight, None if x is None else grad.T @ x, None


_dense.register_autograd(_differentiate, setup_context=_save)
