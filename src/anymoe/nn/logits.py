"""A router's logits, in fp32, since 16-bit logits tie often."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anymoe.nn.padding import without_padding
from anymoe.ops.dense import linear_in_fp32

LEAST_TEMPERATURE = 0.01


class Linear(torch.autograd.Function):
    """`x @ weight.T` in fp32, and 0 for padding. Backward stays in x's dtype, and keeps no copy of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, mask: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, mask)
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):  # autocast refuses "meta"
            return without_padding(linear_in_fp32(x, weight), mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight, mask = ctx.saved_tensors
        grad = without_padding(grad.to(x.dtype), mask)
        grad_x = grad @ weight.to(x.dtype) if ctx.needs_input_grad[0] else None
        grad_weight = (grad.T @ without_padding(x, mask)).to(weight.dtype) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight, None


def cosines(projected: Tensor, weight: Tensor, log_scale: Tensor, mask: Tensor | None) -> Tensor:
    """Of the angles between tokens [T,D] and experts [E,D], over a temperature of `exp(-log_scale)`."""
    similarity = Linear.apply(F.normalize(projected, dim=-1), F.normalize(weight.float(), dim=-1), mask)
    return similarity * log_scale.float().clamp(max=-math.log(LEAST_TEMPERATURE)).exp()
