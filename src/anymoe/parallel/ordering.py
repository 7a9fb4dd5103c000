"""Custom operators that other ranks wait for, which a compiler must neither drop nor reorder.

Inductor schedules by size, so ranks with unequal token counts would order a checkpoint's repeated exchanges
differently. PyTorch's ordered effects cannot be used in a checkpoint, so the order is given to Inductor directly.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from anymoe.ops.custom import CustomOp

_OPERATORS: list[Any] = []


def collective_op(name: str) -> Callable[[Callable[..., Any]], CustomOp]:
    """A decorator, like `anymoe.ops.custom.custom_op`."""

    def define(function: Callable[..., Any]) -> CustomOp:
        operator = CustomOp(name, function)
        _OPERATORS.append(getattr(torch.ops.anymoe, name).default)
        if name.endswith("backward"):  # without tokens, nothing may read its result. Forward ones must stay repeatable
            torch.fx.node.has_side_effect(_OPERATORS[-1])
        return operator

    return define


@torch.compiler.assume_constant_result
def keep_order() -> None:
    """Call it while compiling, and not before: importing Inductor takes seconds."""
    from torch._inductor import ir
    from torch._inductor.lowering import fallback_handler, lowerings
    from torch._inductor.virtualized import V

    latest: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # by graph

    def lower(operator: Any, *args: Any) -> Any:
        result = fallback_handler(operator, add_to_fallback_set=False)(*args)
        kernel: Any = next(step for step in reversed(V.graph.operations) if isinstance(step, ir.FallbackKernel))
        kernel.has_side_effects = lambda: True
        if any(isinstance(arg, ir.IRNode) and ir.get_device_type(arg) == "cpu" for arg in args):
            V.graph.disable_cudagraphs_reason = "anymoe's collective transport, whose splits a replay would not read"
        if V.graph in latest:
            V.graph.additional_buffer_deps[kernel.get_operation_name()].add(latest[V.graph])
        latest[V.graph] = kernel.get_name()
        return result

    for operator in _OPERATORS:
        lowerings.setdefault(operator, functools.partial(lower, operator))
