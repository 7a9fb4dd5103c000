"""Adapters on sharded experts. Their factors are whole on every rank, and a rank multiplies by its part of them.

So they are ordinary weights to DDP, FSDP2, clipping, optimizers and PEFT's files.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anymoe.nn.stacks import Layout
from anymoe.ops.custom import trains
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


def each_factor(pairs: dict[str, Any], change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    return {keyword: (change(a), change(b), *scale) for keyword, (a, b, *scale) in pairs.items()}


def cut_factors(pairs: dict[str, Any], layout: Layout, split: str, part: slice) -> dict[str, Adapter]:
    """What goes with this rank's `part` of the experts, or of their width."""
    if split == "experts":
        return each_factor(pairs, lambda factor: factor[part])
    cut: dict[str, Any] = {}
    for keyword, (a, b, *scale) in pairs.items():
        if keyword == "down_adapter":
            cut[keyword] = a[:, :, part], b, *scale
        else:
            cut[keyword] = a, take(b, first_cut(layout, part)).flatten(1, -2), *scale
    return cut


def for_averaging(pairs: dict[str, Adapter], divisor: int) -> dict[str, Adapter]:
    """With tokens of their own. The wrapper's mean over the ranks joins the parts, so dispatch's division is undone."""
    return pairs if divisor == 1 else each_factor(pairs, lambda factor: _ScaleGradient.apply(factor, divisor))


def completed(pairs: dict[str, Adapter], layer: Layer, hidden: int) -> dict[str, Adapter]:
    """With the same tokens, where no wrapper is needed: every rank gets all of the gradient."""

    def summed(factor: Tensor) -> Tensor:
        if not trains((factor,)):
            return factor
        width = math.gcd(factor.numel(), hidden // 2 or 1)  # a row of fp32 fits where a token of 16 bits does
        return sum_gradient(factor.reshape(-1, width), layer).view(factor.shape)

    return each_factor(pairs, summed)
