"""Copies an adapter's factors between the forms that their owner and that the kernels keep them in.

PEFT holds them in fp32, and one of them with the experts as its innermost dimension.
"""

import math

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, cdiv, next_power_of_2, span, strided
from anymoe.kernels.launch import launch
from anymoe.operands import padded_rank

_ELEMENTS = 4096


@triton.jit
def factor_copy_kernel(old, new, SHAPE: tl.constexpr, NEW_SHAPE: tl.constexpr, BLOCK: tl.constexpr):
    """Three dimensions with any strides. Zeros fill what `new` has more."""
    MIDDLE: tl.constexpr = (NEW_SHAPE[1] + BLOCK[1] - 1) // BLOCK[1]
    LAST: tl.constexpr = (NEW_SHAPE[2] + BLOCK[2] - 1) // BLOCK[2]
    i = span(tl.program_id(0) // (MIDDLE * LAST), BLOCK[0])[:, None, None]
    j = span(tl.program_id(0) // LAST % MIDDLE, BLOCK[1])[None, :, None]
    k = span(tl.program_id(0) % LAST, BLOCK[2])[None, None, :]
    inside = (i < SHAPE[0]) & (j < SHAPE[1]) & (k < SHAPE[2])
    block = tl.load(old[0] + at(i, old[1]) + at(j, old[2]) + at(k, old[3]), inside, other=0.0).to(tl.float32)
    inside = (i < NEW_SHAPE[0]) & (j < NEW_SHAPE[1]) & (k < NEW_SHAPE[2])
    tl.store(new[0] + at(i, new[1]) + at(j, new[2]) + at(k, new[3]), block, inside)


def copy_factor(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """A block is long in both tensors' innermost dimensions."""
    shape, block = tuple(new.shape), [1, 1, 1]
    first, second = (sorted(range(3), key=lambda dim: (shape[dim] == 1, x.stride(dim))) for x in (old, new))
    for dim, most in ((first[0], 32), (second[0], 32), *((dim, _ELEMENTS) for dim in second)):
        block[dim] = min(next_power_of_2(shape[dim]), max(most, block[dim]), _ELEMENTS // math.prod(block) * block[dim])
    if new.numel():
        grid = (math.prod(map(cdiv, shape, block)),)
        launch(factor_copy_kernel, grid, strided(old), strided(new), tuple(old.shape), shape, tuple(block))
    return new


def arranged(factor: torch.Tensor, dtype: torch.dtype, rank_last: bool) -> torch.Tensor:
    """[G,r,N] with r padded, in that dtype, and contiguous as [G,N,r] or as it is. It may be the factor itself."""
    (G, rank, N), old = factor.shape, factor.mT if rank_last else factor
    shape = (G, N, padded_rank(rank)) if rank_last else (G, padded_rank(rank), N)
    if (
        tuple(old.shape) == shape
        and old.dtype == dtype
        and old.stride() == (shape[1] * shape[2], shape[2], 1)
        and old.data_ptr() % 16 == 0
    ):
        return factor
    new = copy_factor(old, old.new_empty(shape, dtype=dtype))
    return new.mT if rank_last else new
