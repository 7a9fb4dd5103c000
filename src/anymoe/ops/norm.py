"""`anymoe.rms_norm` and `anymoe.add_rms_norm`. They are custom operators, so no compiler fuses them past a limit."""

import math
from typing import Any

import torch
from torch import Tensor

from anymoe.operands import Batch
from anymoe.ops.arguments import FLOATS, autocasts, check_tensor
from anymoe.ops.backend import Backend
from anymoe.ops.custom import custom_op

WIDEST = 65_536


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """`x * rsqrt(mean(x^2) + eps) * weight` along the last dimension, computed in fp32 and rounded once.

    Args:
        x: [..., H], with H from 1 to 65,536.
        weight: [H]. Its dtype need not be x's.
        eps: at least 0.

    Returns:
        A contiguous tensor of x's shape and dtype.
    """
    check_eps(eps)
    return _rms_norm(x, weight, float(eps))


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """`rms_norm(total, weight, eps)` and `total = x + residual`, in one pass. `residual` has x's shape.

    It also has x's dtype, except under autocast, where the two are promoted as in an addition.
    """
    check_eps(eps)
    if autocasts(x) and x.dtype in FLOATS:
        check_tensor("residual", residual, x.shape, FLOATS, x)
        dtype = torch.promote_types(x.dtype, residual.dtype)
        x, residual = x.to(dtype), residual.to(dtype)
    return _add_rms_norm(x, residual, weight, float(eps))


def check_eps(eps: float) -> None:
    if not isinstance(eps, (int, float)):
        raise TypeError(f"eps is a {type(eps).__name__}, but must be a number")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps is {eps}, but must be a finite number that is not negative")


def _check(x: Tensor, weight: Tensor, eps: float) -> None:
    check_tensor("x", x, ("H",) * max(getattr(x, "ndim", 1), 1), FLOATS)
    if not 1 <= x.shape[-1] <= WIDEST:
        raise ValueError(f"x has a last dimension of {x.shape[-1]}, but must have one from 1 to {WIDEST}")
    check_tensor("weight", weight, (x.shape[-1],), FLOATS, x)


def _check_add(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    _check(x, weight, eps)
    check_tensor("residual", residual, x.shape, (x.dtype,), x)


@custom_op("rms_norm", _check)
def _rms_norm(run: Backend, x: Batch, weight: Tensor, eps: float) -> Tensor:
    return run.norm_forward(x, None, weight, eps)[0]


@custom_op("add_rms_norm", _check_add)
def _add_rms_norm(run: Backend, x: Batch, residual: Batch, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return run.norm_forward(x, residual, weight, eps)


@_rms_norm.register_fake
def _(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x.new_empty(x.shape)


@_add_rms_norm.register_fake
def _(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


@custom_op("rms_norm_backward")
def _gradients(
    run: Backend, grad_y: Batch, grad_total: Batch | None, x: Batch, weight: Tensor, eps: float, trains_weight: bool
) -> tuple[Tensor, Tensor | None]:
    return run.norm_backward(grad_y, grad_total, x, weight, eps, trains_weight)


@_gradients.register_fake
def _(grad_y: Tensor, grad_total: Any, x: Tensor, weight: Tensor, eps: float, trains_weight: bool) -> Any:
    return x.new_empty(x.shape), weight.new_empty(weight.shape) if trains_weight else None


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, Tensor]) -> None:
    *_, weight, ctx.eps = inputs
    ctx.save_for_backward(inputs[0] if isinstance(output, Tensor) else output[1], weight)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_y: Tensor | None, grad_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
    """For both operators. x and the residual get the same tensor, as they do from an addition."""
    *addends, trains_weight, _ = ctx.needs_input_grad
    grad, grad_weight = grad_total, None
    if grad_y is not None:
        grad, grad_weight = _gradients(grad_y, grad_total, *ctx.saved_tensors, ctx.eps, trains_weight)
    return *(grad if needed else None for needed in addends), grad_weight if trains_weight else None, None


_rms_norm.register_autograd(_backward, setup_context=_save)
_add_rms_norm.register_autograd(_backward, setup_context=_save)
