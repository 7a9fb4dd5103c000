"""Argument checks that the modules share."""

from torch import Tensor


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} is {size!r}, but must be a positive integer")


def flatten_tokens(x: Tensor, hidden: int) -> Tensor:
    """[..., H] as [T, H]."""
    if x.ndim == 0 or x.shape[-1] != hidden:
        raise ValueError(f"x has shape {list(x.shape)}, but must have shape [..., {hidden}]")
    return x.reshape(-1, hidden)


def flatten_choices(name: str, choices: Tensor, x: Tensor, top_k: int) -> Tensor:
    """[..., k] as [T, k], for ids or weights that go with x."""
    shape = (*x.shape[:-1], top_k)
    if choices.shape != shape:
        raise ValueError(f"{name} has shape {list(choices.shape)}, but must have shape {list(shape)} to go with x")
    if choices.device != x.device:
        raise ValueError(f"{name} is on {choices.device}, but must be on {x.device} with x")
    return choices.reshape(-1, top_k)
