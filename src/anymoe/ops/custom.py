"""Custom operators that step aside when nothing is watching.

Compilers, dispatch modes and tensor subclasses need `torch.library.custom_op`. For ordinary tensors in eager code it
only costs time, about as much as a launch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anymoe.private.torch import ordinary, watched


class CustomOp:
    """Called with positional arguments only, none left out. The results that get a gradient must not be views."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._function = function
        self._operator = torch.library.custom_op(f"anymoe::{name}", function, mutates_args=())
        self._recorded: Callable[..., Any] = self._operator  # which raises in backward unless one is registered
        self.register_fake = self._operator.register_fake

    def register_autograd(self, backward: Callable[..., Any], *, setup_context: Callable[..., None]) -> None:
        self._operator.register_autograd(backward, setup_context=setup_context)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = self._function(*inputs)
            setup_context(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        node: Any = type(self._function.__name__, (torch.autograd.Function,), methods)
        self._recorded = node.apply

    def __call__(self, *arguments: Any) -> Any:
        if watched():
            return self._operator(*arguments)
        trains = False
        for tensor in arguments:
            if isinstance(tensor, Tensor):
                if not ordinary(tensor):
                    return self._operator(*arguments)
                trains = trains or tensor.requires_grad
        return (self._recorded if trains and torch.is_grad_enabled() else self._function)(*arguments)


def custom_op(name: str) -> Callable[[Callable[..., Any]], CustomOp]:
    """The decorator that makes `anymoe::name` of a function that changes none of its arguments."""
    return lambda function: CustomOp(name, function)
