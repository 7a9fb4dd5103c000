"""The mask that tells real tokens from padding. The host never reads it."""

import torch
from torch import Tensor

from anymoe.nn.arguments import check_tensors
from anymoe.ops.arguments import INTEGERS


def as_mask(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """As bool. Floats are refused, since an additive mask marks the real tokens with 0."""
    if mask is None:
        return None
    check_tensors(x=x, mask=mask)
    if mask.dtype != torch.bool and mask.dtype not in INTEGERS:
        raise ValueError(f"mask has dtype {mask.dtype}, but must have dtype bool or an integer dtype")
    if mask.shape != x.shape[:-1]:
        raise ValueError(f"mask has shape {list(mask.shape)}, but must have shape {list(x.shape[:-1])} to go with x")
    if mask.device != x.device:
        raise ValueError(f"mask is on {mask.device}, but must be on {x.device} with x")
    return mask.bool()


def without_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """x [..., n] with zeros where mask [...] is False. Padding may hold NaN, so a product would not do."""
    return x if mask is None else x.where(mask[..., None], 0)


def real_tokens(logits: Tensor, mask: Tensor | None) -> Tensor | int:
    """At least 1, to divide by."""
    return max(logits.shape[0], 1) if mask is None else mask.sum().clamp(min=1)
