"""Activations and packed weights in the forms that kernels and custom operators take."""

import functools

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from anymoe.activation import IDENTITY, Activation, Epilogue
from anymoe.formats import Packed
from anymoe.formats.codes import Codes, Stack

UNPACKED = ("", None, None)


def as_epilogue(activation: Activation, interleaved: bool = False) -> Epilogue:
    """The kernels compile the numbers in, so `torch.compile` must not make symbols of them."""
    numbers = [float(guard_scalar(x)) for x in (activation.limit or 0, activation.alpha, activation.up_offset)]
    gated = bool(activation.gated)
    return Epilogue(activation.function, gated, gated and bool(interleaved), gated and not interleaved, *numbers)


def encode(epilogue: Epilogue) -> str:
    """One string, since an operator's schema has no tuples."""
    return " ".join([f"{field}" for field in epilogue])


@functools.cache
def decode(text: str) -> Epilogue:
    """What `encode` wrote. The empty string is no activation."""
    if not text:
        return IDENTITY
    function, gated, interleaved, paired, *numbers = text.split()
    return Epilogue(function, gated == "True", interleaved == "True", paired == "True", *map(float, numbers))


def take_apart(stack: Tensor | Packed) -> tuple[Tensor, tuple[str, Tensor | None, Tensor | None]]:
    """The weights or their codes; and the format, scales and global scales, which an operator takes last."""
    if isinstance(stack, Packed):
        return stack.codes, (stack.format, stack.scales, stack.global_scales)
    return stack, UNPACKED


def put_together(stack: Tensor, format: str, scales: Tensor | None, global_scales: Tensor | None) -> Stack:
    return stack if scales is None else Codes(format, stack, scales, global_scales)
