"""Checks and casts that the public functions share. Each error names the argument, what it got and what it needs."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_scalar

from anymoe.activation import Activation, Epilogue
from anymoe.formats.codes import Codes, Stack

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint64, torch.uint32, torch.uint16, torch.uint8)
MOST_ROWS = 2**30  # what a ragged tensor descriptor can address


def check_tensor(
    name: str, tensor: Tensor, shape: Sequence[int | str], dtypes: Sequence[torch.dtype], like: Tensor | None = None
) -> None:
    """A string in `shape` names a dimension of any size. `like` is a tensor on the right device."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a tensor")
    _check_shape(name, tensor.shape, shape)
    if tensor.dtype not in dtypes:
        whose = ", as the input has" if like is not None and dtypes == (like.dtype,) else ""
        raise TypeError(f"{name} has dtype {tensor.dtype}, but must have {' or '.join(map(str, dtypes))}{whose}")
    if like is not None and tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {like.device}, as the input is")
    if forward_ad.unpack_dual(tensor).tangent is not None:  # a custom operator would drop it without a word
        raise NotImplementedError(f"{name} has a tangent, but anymoe has no forward-mode derivatives")


def check_stack(name: str, stack: Stack, shape: Sequence[int | str], x: Tensor) -> None:
    """Weights that go with x, packed or not."""
    if isinstance(stack, Codes):
        _check_shape(name, stack.shape, shape)
        check_tensor(name, stack.codes, ("E", "N", "K"), (torch.uint8,), x)
    else:
        check_tensor(name, stack, shape, (x.dtype,), x)


def _check_shape(name: str, shape: Sequence[int], needed: Sequence[int | str]) -> None:
    fits = len(shape) == len(needed)
    for got, wanted in zip(shape, needed, strict=False):
        fits = fits and (isinstance(wanted, str) or got == wanted)
    if not fits:
        raise ValueError(f"{name} has shape {list(shape)}, but must be [{', '.join(map(str, needed))}]")


def check_integers(**values: int) -> None:
    for name, value in values.items():
        if not isinstance(value, (int, torch.SymInt, numbers.Integral)):
            raise TypeError(f"{name} is {value!r}, but must be an integer")


def check_counts(name: str, rows: int, stack_name: str, groups: int) -> None:
    """The limits of a grouped product."""
    if rows > MOST_ROWS:
        raise ValueError(f"{name} makes {rows} rows, but the limit is {MOST_ROWS}")
    if groups == 0:
        raise ValueError(f"{stack_name} is empty, but must hold at least one group")


def as_epilogue(activation: Activation, interleaved: bool = False) -> Epilogue:
    """The kernels compile the numbers in, so `torch.compile` must not make symbols of them."""
    numbers = [float(guard_scalar(x)) for x in (activation.limit or 0, activation.alpha, activation.up_offset)]
    gated = bool(activation.gated)
    return Epilogue(activation.function, gated, gated and bool(interleaved), gated and not interleaved, *numbers)


def check_precision(precision: str | None) -> str:
    """Checks a `precision` argument, and returns it as the steps take it: empty for None."""
    if precision not in (None, "fp8_rowwise", "mxfp8"):
        raise ValueError(f"precision is {precision!r}, but must be None or one of 'fp8_rowwise' and 'mxfp8'")
    return precision or ""


def autocasts(tensor: Any) -> bool:
    """Whether autocast is on where this tensor is."""
    if not isinstance(tensor, Tensor):
        return False
    if tensor.is_cuda:  # much quicker than asking for the device
        return torch.is_autocast_enabled("cuda")
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def autocast(tensor: Any) -> Any:
    """Cast a matrix operand as autocast would for `torch.mm`. Anything else is left for `check_tensor` to judge."""
    if autocasts(tensor) and tensor.dtype in FLOATS:
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor
