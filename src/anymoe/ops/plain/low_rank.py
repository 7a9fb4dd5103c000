"""The adapters' products."""

import torch.nn.functional as F
from torch import Tensor

from anymoe.operands import Groups, Rows, empty_in_order_of, padded_rank
from anymoe.ops.plain.gemm import ragged_reduction, ragged_rows
from anymoe.ops.plain.routing import copied


def narrow_rows(a: Rows, factor: Tensor, groups: Groups, scale: float) -> Tensor:
    a, rank = copied(a), factor.shape[2]
    low = ragged_rows(a.float(), factor.to(a.dtype).float(), groups) * scale  # rounded once, as the kernel's is
    return F.pad(low.to(a.dtype), (0, padded_rank(rank) - rank))


def weigh(low: Tensor, weights: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
    return (low * weights.flatten()[order, None]).to(low.dtype)


def factor_gradient(low: Tensor, a: Rows, groups: Groups, factor: Tensor) -> Tensor:
    return empty_in_order_of(factor).copy_(ragged_reduction(low[:, : factor.shape[1]], copied(a), groups))
