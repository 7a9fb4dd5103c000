"""The experts' forward pass for a few tokens, with packed weights."""

from typing import cast

import torch

from anymoe.activation import IDENTITY, Epilogue
from anymoe.formats.codes import Codes
from anymoe.formats.projection import Projection
from anymoe.kernels.decode.few_tokens import slots_term
from anymoe.kernels.decode.sort import few_sort
from anymoe.kernels.packed.gemm import portable_packed_rows
from anymoe.kernels.routing.combine import combine
from anymoe.operands import Groups


def few_tokens_packed(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, gate_up: Projection, down: Projection, epilogue: Epilogue
) -> torch.Tensor:
    """The whole of `anymoe.experts`, forward only, in four launches and one for each adapter."""
    ids = ids.contiguous()
    rows, inverse, offsets, experts = few_sort(x, ids, len(down.weight))
    for projection, activation in ((gate_up, epilogue), (down, IDENTITY)):
        term, stack = slots_term(rows, ids, projection, inverse), cast(Codes, projection.stack).mT
        rows = portable_packed_rows(
            rows, stack, Groups(offsets), projection.bias, activation, term=term, experts=experts
        )
    return combine(rows, inverse, weights)
