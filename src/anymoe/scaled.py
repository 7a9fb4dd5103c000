"""FP8 values with their scales, as the quantizers hand them to the GEMMs."""

from typing import NamedTuple

import torch

DIALECTS = {"e4m3fn": torch.float8_e4m3fn, "e4m3fnuz": torch.float8_e4m3fnuz}
SMALLEST_AMAX = 1e-12  # stands in for the largest value of an all-zero block, so that its scale is not 0


class Scaled(NamedTuple):
    """An operand of a GEMM, with one scale for each span that the product sums over."""

    values: torch.Tensor
    scales: torch.Tensor  # fp32: the operand is about values * scales
    dtype: torch.dtype  # of a product's result


Operand = torch.Tensor | Scaled


def unpack(operand: Operand) -> tuple[torch.Tensor, torch.Tensor | None, torch.dtype]:
    """The fields of `Scaled`, with no scales for an ordinary tensor."""
    return operand if isinstance(operand, Scaled) else (operand, None, operand.dtype)
