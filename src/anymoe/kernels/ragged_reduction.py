"""The grouped GEMM whose groups cut the sum: every weight gradient."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from anymoe.kernels.blocks import (
    aligned,
    at,
    cdiv,
    describable,
    dot,
    halves,
    load_rows,
    load_rows_transposed,
    ragged,
    store_rows,
    strided,
    swizzle,
)
from anymoe.kernels.device import current_target, dot_precision
from anymoe.kernels.tiles import gemm_tile


@triton.jit
def _store(c, group, row, col, M, N, block):
    if isinstance(c, tl.tensor_descriptor):
        c.store([group, row, col], block.to(c.dtype).reshape(1, block.shape[0], block.shape[1]))
    else:
        store_rows((c[0] + at(group, c[1]), c[2], c[3]), row, M - row, col, N, block)


@triton.jit(do_not_specialize=["groups"])
def ragged_reduction_kernel(
    a, b, c, offsets, groups, M, N,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr, PERSIST: tl.constexpr,
):  # fmt: skip
    """`c[g] = a[rows of g].T @ b[rows of g]` for a [R,M] and b [R,N].

    One program sums a tile over all of its group's rows, so there are no atomics and an empty group stores zeros.
    """
    row_tiles, col_tiles = tl.cdiv(M, ROWS), tl.cdiv(N, COLS)
    per_group = row_tiles * col_tiles
    for tile in tl.range(tl.program_id(0), groups * per_group, tl.num_programs(0), flatten=PERSIST):
        group = tile // per_group
        row_tile, col_tile = swizzle(tile % per_group, row_tiles, col_tiles)
        row, col = row_tile * ROWS, col_tile * COLS
        start = tl.load(offsets + group)
        count = tl.load(offsets + group + 1) - start

        total = tl.zeros((ROWS, COLS), tl.float32)
        steps = tl.maximum(tl.cdiv(count, DEPTH), 1)
        tl.assume(steps > 0)  # Triton flattens only loops that it knows to run; an empty group loads zeros
        for step in range(steps):
            left = load_rows_transposed(a, start, count, step * DEPTH, row, M, DEPTH, ROWS)
            right = load_rows(b, start, count, step * DEPTH, col, N, DEPTH, COLS)
            total = dot(left, right, total, PRECISION)

        low, high = halves(total)
        _store(c, group, row, col, M, N, low)
        _store(c, group, row, col + COLS // 2, M, N, high)


def ragged_reduction(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """[R,M] and [R,N] -> [G,M,N]. Rows past the last group are never read."""
    G, M, N = len(offsets) - 1, a.shape[1], b.shape[1]
    c = a.new_empty(G, M, N)
    if c.numel() == 0 or len(a) == 0:
        return c.zero_()
    target = current_target()
    descriptors = describable(target, a, b, c)
    tile = gemm_tile(target, a.dtype, M, N, descriptors or aligned(a, b, c))
    tiles = G * cdiv(M, tile.rows) * cdiv(N, tile.cols)
    programs = min(tiles, target.processors * 8 // tile.warps) if descriptors else tiles
    ragged_reduction_kernel[(programs,)](
        ragged(a, [tile.depth, tile.rows], descriptors),
        ragged(b, [tile.depth, tile.cols], descriptors),
        TensorDescriptor.from_tensor(c, [1, tile.rows, tile.cols // 2]) if descriptors else strided(c),
        offsets, G, M, N, *tile.block, dot_precision(target, a.dtype), descriptors,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return c
