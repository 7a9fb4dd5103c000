"""The forms that a GEMM's operand takes, other than a plain tensor."""

from typing import NamedTuple

import torch

DIALECTS = {"e4m3fn": torch.float8_e4m3fn, "e4m3fnuz": torch.float8_e4m3fnuz}
SMALLEST_AMAX = 1e-12  # stands in for the largest value of an all-zero block, so that its scale is not 0


class Scaled(NamedTuple):
    """FP8 values, with one scale for each span that the product sums over."""

    values: torch.Tensor
    scales: torch.Tensor  # fp32: the operand is about values * scales
    dtype: torch.dtype  # of a product's result

    @property
    def shape(self) -> torch.Size:
        return self.values.shape


class Gathered(NamedTuple):
    """Rows in expert order that have not been copied: row r is `tokens[order[r] // k]`. See `ops.steps.Plan`."""

    tokens: torch.Tensor
    order: torch.Tensor
    inverse: torch.Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.order.shape[0], self.tokens.shape[1]


Rows = torch.Tensor | Gathered
Operand = torch.Tensor | Scaled | Gathered


def unpack(operand: Operand) -> tuple[torch.Tensor, torch.Tensor | None, torch.dtype]:
    """The tensor that holds the values, the scales if there are any, and the dtype of a product."""
    if isinstance(operand, Scaled):
        return operand
    tensor = operand.tokens if isinstance(operand, Gathered) else operand
    return tensor, None, tensor.dtype


def source(rows: Rows) -> tuple[torch.Tensor, torch.Tensor | None, int]:
    """For a kernel that can gather: the tensor to read, the order or None, and k."""
    return (rows.tokens, rows.order, rows.inverse.shape[1]) if isinstance(rows, Gathered) else (rows, None, 1)
