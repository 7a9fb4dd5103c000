"""Argument checks that the modules share."""

import math
import numbers

from torch import Tensor


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} is {size!r}, but must be a positive int")


def check_factor(name: str, factor: float | None) -> None:
    if factor is not None and not (isinstance(factor, numbers.Real) and 0 < float(factor) < math.inf):
        raise ValueError(f"{name} is {factor!r}, but must be a positive finite number or None")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")


def check_tensors(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a tensor")


def check_tokens(x: Tensor, hidden: int) -> None:
    check_tensors(x=x)
    if not x.is_floating_point():
        raise TypeError(f"x has dtype {x.dtype}, but must have a floating-point dtype")
    if x.ndim == 0 or x.shape[-1] != hidden:
        raise ValueError(f"x has shape {list(x.shape)}, but must have shape [..., {hidden}]")


def flatten_tokens(x: Tensor, hidden: int) -> Tensor:
    """[..., H] as [T, H]."""
    check_tokens(x, hidden)
    return x.reshape(-1, hidden)


def flatten_choices(name: str, choices: Tensor, x: Tensor, top_k: int) -> Tensor:
    """[..., k] as [T, k], for ids or weights that go with x."""
    shape = (*x.shape[:-1], top_k)
    if choices.shape != shape:
        raise ValueError(f"{name} has shape {list(choices.shape)}, but must have shape {list(shape)} to go with x")
    if choices.device != x.device:
        raise ValueError(f"{name} is on {choices.device}, but must be on {x.device} with x")
    return choices.reshape(-1, top_k)
