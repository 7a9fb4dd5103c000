"""The whole passes that packed weights take with few rows."""

import torch

from anymoe.activation import IDENTITY, Epilogue
from anymoe.formats.codes import Codes
from anymoe.kernels.decode.sort import MOST_SLOTS, few_sort
from anymoe.kernels.packed.gemm import in_planes, packed_rows, packed_rows_pay, planes_of
from anymoe.kernels.packed.unpack import unpack_in_turn
from anymoe.kernels.routing.combine import combine


def few_packed_pay(slots: int, gate_up: Codes, down: Codes) -> bool:
    return slots <= MOST_SLOTS and packed_rows_pay(slots, gate_up.mT) and packed_rows_pay(slots, down.mT)


def few_packed_experts(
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


def packed_linear(x: torch.Tensor, weight: Codes) -> torch.Tensor:
    """`x @ weight[0].T`."""
    if packed_rows_pay(len(x), weight.mT):
        return packed_rows(in_planes(x, weight), weight.mT)
    ((_, _, weights),) = unpack_in_turn(weight, x.dtype)
    return torch.mm(x, weights[0].T, out=x.new_empty(len(x), weight.shape[1]))
