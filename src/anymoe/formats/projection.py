"""One of the experts' two linear layers, as steps and launchers take it."""

from typing import NamedTuple

from torch import Tensor

from anymoe.formats.codes import Codes, Stack
from anymoe.operands import Factor


class Projection(NamedTuple):
    """It acts as `stack + scale * b @ a`."""

    weight: Tensor  # [E,out,in], or a packed stack's codes
    bias: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    scales: Tensor | None = None  # the rest of a packed stack
    extra: Tensor | None = None
    format: str = ""
    scale: Factor = 1.0

    @property
    def stack(self) -> Stack:
        return self.weight if self.scales is None else Codes(self.format, self.weight, self.scales, self.extra)
