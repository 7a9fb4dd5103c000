"""Custom operators that other ranks wait for, which a compiler must neither drop nor reorder.

Inductor schedules by size, so ranks with unequal token counts would order a checkpoint's repeated exchanges
differently. PyTorch's ordered effects cannot be used in a checkpoint, so the order is given to Inductor directly.
"""

from collections.abc import Callable
from typing import Any

import torch

from anymoe.ops.custom import CustomOp
from anymoe.private.torch import order_in_inductor

_OPERATORS: list[Any] = []


def in_order(name: str) -> Any:
    """Adds the operator of this name to those that `keep_order` is about, and returns it."""
    _OPERATORS.append(getattr(torch.ops.anymoe, name).default)
    if name.endswith("backward"):  # without tokens, nothing may read its result. Forward ones must stay repeatable
        torch.fx.node.has_side_effect(_OPERATORS[-1])
    return _OPERATORS[-1]


def collective_op(name: str) -> Callable[[Callable[..., Any]], CustomOp]:
    """A decorator, like `anymoe.ops.custom.custom_op`, for a function that is no step."""

    def define(function: Callable[..., Any]) -> CustomOp:
        operator = CustomOp(name, function)
        in_order(name)
        return operator

    return define


@torch.compiler.assume_constant_result
def keep_order() -> None:
    """Call it while compiling, and not before: importing Inductor takes seconds."""
    order_in_inductor(_OPERATORS)
