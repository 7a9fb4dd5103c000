"""The norm's launchers in plain PyTorch."""

import torch
from torch import Tensor


def _unit(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x.contiguous().float()
    scale = (x * x).mean(-1, keepdim=True).add_(eps).rsqrt_()
    return x * scale, scale


def norm_forward(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor | None]:
    total = x if residual is None else torch.add(x, residual, out=x.new_empty(x.shape))
    return _unit(total, eps)[0].mul_(weight.float()).to(x.dtype), None if residual is None else total


def norm_backward(
    grad_y: Tensor, grad_total: Tensor | None, x: Tensor, weight: Tensor, eps: float, trains_weight: bool
) -> tuple[Tensor, Tensor | None]:
    (unit, scale), grad_y = _unit(x, eps), grad_y.float()
    grad = grad_y * weight
    grad = (grad - unit * (grad * unit).mean(-1, keepdim=True)) * scale
    grad_x = x.new_empty(x.shape).copy_(grad if grad_total is None else grad + grad_total)
    return grad_x, (grad_y * unit).reshape(-1, len(weight)).sum(0).to(weight.dtype) if trains_weight else None
