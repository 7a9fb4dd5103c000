"""Turns the gradients that reentrant checkpointing would lose into an error.

It runs its function without a graph, and then attaches the tensors that the function returns directly. One that leaves
inside a `Routing`, or on an attribute, would be a constant. So such tensors get a backward that raises, which the
checkpoint replaces on those that it attaches.
"""

from typing import Any

import torch
from torch import Tensor

from anymoe.private.torch import forward_gradients

_anchor = torch.zeros((), device="cpu", dtype=torch.float32, requires_grad=True)  # so that there is a backward


def __getattr__(name: str) -> bool:
    """`active`: whether an autograd function's forward is running, which unlike `no_grad` stops forward-mode gradients.

    Compiled code reads a module's attribute again before each run. It could not call a function that asks this.
    """
    if name != "active":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return not forward_gradients() and not torch.is_inference_mode_enabled()


@torch.library.custom_op("anymoe::refuse_gradients", mutates_args=())
def _refuse(grads: list[Tensor]) -> Tensor:
    """An operator, so that compiled code raises when it runs and not when it is traced."""
    raise RuntimeError(
        "this Routing was made inside reentrant checkpointing, which gives no gradient to its weights, balance_loss "
        "and z_loss unless the function returns them as separate tensors: do that, or pass use_reentrant=False"
    )


_refuse.register_fake(lambda grads: grads[0].new_empty((), device="cpu", dtype=torch.float32))


class _Guard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return _refuse(list(grads)), *[None] * len(grads)


def guard(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Copies that raise if a gradient reaches them."""
    with torch.enable_grad():
        return _Guard.apply(_anchor, *tensors)
