"""The experts' forward pass for a few tokens, with packed weights."""

import torch

from anymoe.activation import IDENTITY, Epilogue
from anymoe.formats.codes import Codes
from anymoe.kernels.decode.sort import few_sort
from anymoe.kernels.packed.gemm import packed_rows, planes_of
from anymoe.kernels.routing.combine import combine


def few_tokens_packed(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    gate_up: Codes,
    gate_up_bias: torch.Tensor | None,
    down: Codes,
    down_bias: torch.Tensor | None,
    epilogue: Epilogue,
) -> torch.Tensor:
    """The whole of `anymoe.experts`, forward only, in four launches."""
    rows, inverse, offsets, experts = few_sort(x, ids, len(down.codes), planes_of(gate_up))
    rows = packed_rows(rows, gate_up.mT, offsets, gate_up_bias, epilogue, experts, planes_of(down))
    return combine(packed_rows(rows, down.mT, offsets, down_bias, IDENTITY, experts), inverse, weights)
