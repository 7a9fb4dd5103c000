"""FP8 operands."""

import itertools

import torch
from torch import Tensor

from anymoe.operands import DIALECTS, SMALLEST_AMAX, Groups, Rows, Scaled
from anymoe.ops.plain.routing import copied


def fp8_dtypes() -> list[torch.dtype]:
    return list(DIALECTS.values())


def _quantize(x: Tensor, dim: int, fp8: torch.dtype, power_of_two: bool) -> tuple[Tensor, Tensor]:
    amax = x.abs().amax(dim, keepdim=True).float() if x.shape[dim] else x.float().sum(dim, keepdim=True)
    multiplier = torch.full_like(amax, torch.finfo(fp8).max) / amax.clamp(min=SMALLEST_AMAX)
    if power_of_two:
        multiplier = (multiplier.view(torch.int32) & 0x7F800000).view(torch.float32).where(~amax.isnan(), amax)
    return (x.float() * multiplier).to(fp8), multiplier.reciprocal().squeeze(dim)


def quantize_rows(source: Rows, fp8: torch.dtype, power_of_two: bool = False) -> Scaled:
    rows = copied(source).contiguous()
    return Scaled(*_quantize(rows, 1, fp8, power_of_two), rows.dtype)


def quantize_groups(x: Tensor, groups: Groups, fp8: torch.dtype, power_of_two: bool = False) -> Scaled:
    q = x.new_zeros(x.T.shape, dtype=fp8).T
    scales = x.new_empty(len(groups.offsets) - 1, x.shape[1], dtype=torch.float32)
    for group, (start, end) in enumerate(itertools.pairwise(groups.offsets.tolist())):
        q[start:end], scales[group] = _quantize(x[start:end], 0, fp8, power_of_two)
    return Scaled(q, scales, x.dtype)


def quantize_stack(b: Tensor, fp8: torch.dtype) -> Scaled:
    q, scales = _quantize(b.mT.contiguous(), 2, fp8, False)
    return Scaled(q.mT, scales, b.dtype)
