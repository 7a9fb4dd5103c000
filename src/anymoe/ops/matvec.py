"""A dense layer for one token, which has no gradients."""

from typing import Any

import torch
from torch import Tensor

from anymoe.ops.arguments import FLOATS, check_tensor
from anymoe.ops.backend import Backend
from anymoe.ops.custom import custom_op

WIDEST = 16_384


def matvec(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for x [1,K]."""
    return _matvec(x, weight, bias, None, None, 0.0, False)[0]


def add_norm_matvec(
    x: Tensor, residual: Tensor, gain: Tensor, eps: float, weight: Tensor, bias: Tensor | None, fp32: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """`matvec` of the first result of `add_rms_norm`, in `fp32` if so, and then both of that function's results."""
    return _matvec(x, weight, bias, residual, gain, eps, fp32)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, gain: Any, *_: Any) -> None:
    check_tensor("x", x, (1, "K"), FLOATS)
    if not 1 <= x.shape[1] <= WIDEST:
        raise ValueError(f"x is {x.shape[1]} wide, but must be from 1 to {WIDEST}")
    check_tensor("weight", weight, ("N", x.shape[1]), FLOATS, x)
    if bias is not None:
        check_tensor("bias", bias, weight.shape[:1], FLOATS, x)
    if residual is not None:
        check_tensor("residual", residual, x.shape, (x.dtype,), x)
        check_tensor("gain", gain, x.shape[1:], FLOATS, x)


@custom_op("matvec", _check)
def _matvec(
    run: Backend,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    gain: Tensor | None,
    eps: float,
    fp32: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return run.matvec(x, weight, bias, residual, gain, eps, fp32)


@_matvec.register_fake
def _(x: Tensor, weight: Tensor, bias: Any, residual: Any, gain: Any, eps: float, fp32: bool) -> Any:
    y = x.new_empty(1, weight.shape[0], dtype=torch.float32 if fp32 else x.dtype)
    return y, *(None if residual is None else x.new_empty(x.shape) for _ in range(2))
