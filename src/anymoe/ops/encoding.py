"""An activation in the forms that kernels and custom operators take."""

import functools

from torch.fx.experimental.symbolic_shapes import guard_scalar

from anymoe.activation import IDENTITY, Activation, Epilogue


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
