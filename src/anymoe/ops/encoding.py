"""An activation as one string, which a custom operator can take as an argument."""

import functools

from torch.fx.experimental.symbolic_shapes import guard_scalar

from anymoe.activation import IDENTITY, Activation, Epilogue


def encode(activation: Activation, interleaved: bool) -> str:
    """The kernels compile the numbers in, so `torch.compile` must not make symbols of them."""
    limit, alpha, up_offset = (guard_scalar(x) for x in (activation.limit or 0, activation.alpha, activation.up_offset))
    layout = "single" if not activation.gated else "interleaved" if interleaved else "paired"
    return f"{activation.function} {layout} {limit} {alpha} {up_offset}"


@functools.cache
def decode(text: str) -> Epilogue:
    """What `encode` wrote. The empty string is no activation."""
    if not text:
        return IDENTITY
    function, layout, *numbers = text.split()
    return Epilogue(function, layout != "single", layout == "interleaved", layout == "paired", *map(float, numbers))
