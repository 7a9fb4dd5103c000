"""The activations that the kernels fuse."""

import math
from dataclasses import dataclass
from typing import NamedTuple

FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")


@dataclass(frozen=True)
class Activation:
    """`f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`, or `f(min(x, limit))` when not gated.

    Attributes:
        function: `f`, one of "silu", "gelu", "gelu_tanh", "relu" and "relu2" (ReLU squared).
        gated: whether the first projection has a gate half and an up half.
        limit: the clamp; None for none.
        alpha: the slope in `silu(x) = x * sigmoid(alpha * x)`.
        up_offset: added to the up half after its clamp.
    """

    function: str = "silu"
    gated: bool = True
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS:
            raise ValueError(f"function is {self.function!r}, but must be one of {', '.join(FUNCTIONS)}")
        if self.limit is not None and not 0 < self.limit < math.inf:
            raise ValueError(f"limit is {self.limit}, but must be a positive finite number or None")
        if not (abs(self.alpha) < math.inf and abs(self.up_offset) < math.inf):
            raise ValueError(f"alpha is {self.alpha} and up_offset is {self.up_offset}, but both must be finite")
        if self.alpha != 1 and self.function != "silu":
            raise ValueError(f"alpha is {self.alpha}, but must be 1 for {self.function!r}: only 'silu' has a slope")
        if self.up_offset != 0 and not self.gated:
            raise ValueError(f"up_offset is {self.up_offset}, but must be 0 when there is no gate")


NAMED = {
    "swiglu": Activation("silu"),
    "geglu": Activation("gelu"),
    "geglu_tanh": Activation("gelu_tanh"),
    "reglu": Activation("relu"),
    "gpt_oss": Activation("silu", limit=7.0, alpha=1.702, up_offset=1.0),
    **{function: Activation(function, gated=False) for function in FUNCTIONS},
}


def find_activation(activation: str | Activation) -> Activation:
    """The activation with this name, or the value itself."""
    if isinstance(activation, Activation):
        return activation
    if not isinstance(activation, str) or activation not in NAMED:
        raise ValueError(
            f"activation is {activation!r}, but must be an anymoe.Activation, a callable or one of {', '.join(NAMED)}"
        )
    return NAMED[activation]


class Epilogue(NamedTuple):
    """An activation as a kernel sees it, with the order of the columns that it reads."""

    function: str = "identity"
    gated: bool = False
    interleaved: bool = False  # gate and up alternate
    paired: bool = False  # the gate half comes first, then the up half
    limit: float = 0.0  # 0 for none
    alpha: float = 1.0
    up_offset: float = 0.0


IDENTITY = Epilogue()
