"""The experts' forward pass for a few tokens, with packed weights."""

import torch

from anymoe.activation import IDENTITY, Epilogue
from anymoe.formats.codes import FORMATS
from anymoe.formats.projection import Projection
from anymoe.kernels.decode.few_tokens import slots_term
from anymoe.kernels.decode.sort import few_sort
from anymoe.kernels.packed.gemm import packed_rows
from anymoe.kernels.routing.combine import combine
from anymoe.operands import Groups


def few_tokens_packed(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, gate_up: Projection, down: Projection, epilogue: Epilogue
) -> torch.Tensor:
    """The whole of `anymoe.experts`, forward only, in four launches and one for each adapter."""
    ids = ids.contiguous()
    rows, inverse, offsets, experts = few_sort(x, ids, len(down.weight), FORMATS[gate_up.format].planes)
    for projection, activation, reader in ((gate_up, epilogue, down.stack), (down, IDENTITY, None)):
        term, stack = slots_term(rows, ids, projection, inverse), projection.stack.mT
        rows = packed_rows(rows, stack, Groups(offsets), projection.bias, activation, None, term, reader, experts)
    return combine(rows, inverse, weights)
