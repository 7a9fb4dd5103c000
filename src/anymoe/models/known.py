"""Knows a module by the source of its methods, and gives it a class of ours."""

import ast
import functools
import inspect
import textwrap
from types import CodeType, MethodType
from typing import Any

from torch import Tensor

from anymoe.ops.arguments import FLOATS
from anymoe.private.accelerate import OLD_FORWARD
from anymoe.private.torch import ORDINARY_TYPES


@functools.cache
def statements(code: CodeType | None) -> str | None:
    """A function's body without docstring, comments or layout. Read from its code, so a decorator cannot hide."""
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]  # type: ignore[arg-type]
    except (OSError, TypeError, SyntaxError):
        return None
    if not isinstance(function, ast.FunctionDef):
        return None
    return "\n".join(map(ast.unparse, function.body[ast.get_docstring(function) is not None :]))


def running_forward(module: Any) -> Any:
    """A `device_map` wraps the forward and keeps the one that it found. Any other on the object is someone's choice."""
    return getattr(vars(module).get(OLD_FORWARD, module.forward), "__func__", None)


def change_class(module: Any, kind: Any) -> None:
    """Parameters, hooks and state-dict keys all stay."""
    module.__class__ = kind
    if OLD_FORWARD in vars(module):
        setattr(module, OLD_FORWARD, MethodType(kind.forward, module))
    elif "forward" in vars(module):  # the stock method, left behind when a `device_map` was removed
        del module.forward


def ordinary(tensor: Tensor) -> bool:
    """Whether the operators take it."""
    return type(tensor) in ORDINARY_TYPES and tensor.dtype in FLOATS and (tensor.is_cuda or tensor.is_cpu)
