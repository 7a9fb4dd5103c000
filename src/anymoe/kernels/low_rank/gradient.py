"""The gradient of an adapter's factor: a sum over each group's rows, of which one operand has few columns."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, cdiv, dot, span, strided
from anymoe.kernels.device import current_target, dot_precision
from anymoe.kernels.gemm.choose import narrow_tile
from anymoe.kernels.launch import launch
from anymoe.kernels.low_rank.factors import copy_factor
from anymoe.operands import Groups, Rows, empty_in_order_of, source


@triton.jit
def factor_gradient_kernel(
    low, a, order, c, offsets, N, RANK: tl.constexpr, TOP_K: tl.constexpr,
    DEPTH: tl.constexpr, RANKS: tl.constexpr, COLS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`c[g] = low[rows of g].T @ a[rows of g]`. There are no atomics."""
    PADDED: tl.constexpr = (RANK + 15) // 16 * 16
    col_tiles, lane = tl.cdiv(N, COLS), tl.arange(0, DEPTH)
    group, cols = tl.program_id(0) // col_tiles, span(tl.program_id(0) % col_tiles, COLS)
    rank, start = span(tl.program_id(1), RANKS), tl.load(offsets + group)
    count = tl.load(offsets + group + 1) - start

    total = tl.zeros((COLS, RANKS), tl.float32)
    for first in range(0, count, DEPTH):
        row, live = start.to(tl.int64) + first + lane, lane < count - first
        slot = row if order is None else tl.load(order + row, live, other=0)
        pointers = a[0] + at(slot // TOP_K, a[1])[None, :] + at(cols, a[2])[:, None]
        left = tl.load(pointers, live[None, :] & (cols < N)[:, None], other=0.0)
        right = tl.load(low + (row * PADDED)[:, None] + rank[None, :], live[:, None] & (rank < PADDED)[None, :], 0.0)
        total = dot(left, right, total, PRECISION)
    pointers = c[0] + at(group, c[1]) + at(rank, c[2])[None, :] + at(cols, c[3])[:, None]
    tl.store(pointers, total, (rank < RANK)[None, :] & (cols < N)[:, None])


@triton.jit(do_not_specialize=["groups"])
def weigh_kernel(low, order, weights, out, offsets, groups, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """`out[r] = low[r] * weights[order[r]]`."""
    place = span(tl.program_id(0), BLOCK)
    live = place // WIDTH < tl.load(offsets + groups)
    weight = tl.load(weights + tl.load(order + place // WIDTH, live, other=0), live).to(tl.float32)
    tl.store(out + place, tl.load(low + place, live).to(tl.float32) * weight, live)


def weigh(low: torch.Tensor, weights: torch.Tensor, order: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Each row times its slot's weight."""
    out, groups = low.new_empty(low.shape), offsets.shape[0] - 1
    grid = (cdiv(low.numel(), 1024),)
    launch(weigh_kernel, grid, low, order, weights.contiguous(), out, offsets, groups, low.shape[1], 1024)
    return out


def factor_gradient(low: torch.Tensor, a: Rows, groups: Groups, factor: torch.Tensor) -> torch.Tensor:
    """[M, r padded] and [M,N] -> [G,r,N], in the factor's dtype and memory order, which spares autograd a copy."""
    (values, order, top_k), (G, rank, N), result = source(a), factor.shape, empty_in_order_of(factor)
    if result.numel() == 0 or a.shape[0] == 0:
        return result.zero_()
    c = result if result.stride(0) >= rank * N else factor.new_empty(G, rank, N)  # or the stores would be scattered
    tile = narrow_tile(low.dtype, low.shape[1])
    launch(
        factor_gradient_kernel, (G * cdiv(N, tile.depth), cdiv(rank, tile.cols)),
        low, strided(values), order, strided(c), groups.offsets, N, rank, top_k, *tile.block,
        dot_precision(current_target(), low.dtype), num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return result if c is result else copy_factor(c, result)
