"""Adapters on sharded experts. Their factors are whole on every rank, and a rank multiplies by its part of them.

So they are ordinary weights to DDP, FSDP2, clipping, optimizers and PEFT's files.
"""

import math
from typing import Any

import torch
from torch import Tensor

from anymoe.nn.stacks import Layout
from anymoe.ops.experts.api import Adapter
from anymoe.parallel.link import Layer
from anymoe.parallel.replicated import sum_gradient
from anymoe.parallel.shares import first_cut, take


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: int) -> Tensor:
        ctx.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None


def cut_factors(pairs: dict[str, Adapter], layout: Layout, split: str, part: slice) -> dict[str, Adapter]:
    """What goes with this rank's `part` of the experts, or of their width."""

    def cut(keyword: str, a: Tensor, b: Tensor) -> Adapter:
        if split == "experts":
            return a[part], b[part]
        if keyword == "down_adapter":
            return a[:, :, part].contiguous(), b
        return a, take(b, first_cut(layout, part)).flatten(1, -2).contiguous()

    return {keyword: cut(keyword, *pair) for keyword, pair in pairs.items()}


def for_averaging(pairs: dict[str, Adapter], divisor: int) -> dict[str, Adapter]:
    """With tokens of their own. The wrapper's mean over the ranks joins the parts, so dispatch's division is undone."""
    if divisor == 1:
        return pairs
    scale = _ScaleGradient.apply
    return {keyword: (scale(a, divisor), scale(b, divisor)) for keyword, (a, b) in pairs.items()}


def completed(pairs: dict[str, Adapter], layer: Layer, hidden: int) -> dict[str, Adapter]:
    """With the same tokens, where no wrapper is needed: every rank gets all of the gradient."""

    def summed(factor: Tensor) -> Tensor:
        width = math.gcd(factor.shape[0] * factor.shape[1] * factor.shape[2], hidden)  # a row fits where a token does
        return sum_gradient(factor.reshape(-1, width), layer).view(factor.shape)

    return {keyword: (summed(a), summed(b)) for keyword, (a, b) in pairs.items()}
