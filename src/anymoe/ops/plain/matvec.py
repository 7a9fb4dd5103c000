"""A dense layer for one token."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anymoe.ops.plain.norm import norm_forward


def matvec(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, gain: Tensor, eps: float, fp32: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    normed, total = (None, None) if residual is None else norm_forward(x, residual, gain, eps)
    dtype = torch.float32 if fp32 else x.dtype
    y = F.linear(
        (x if normed is None else normed).to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    )
    return y, normed, total
