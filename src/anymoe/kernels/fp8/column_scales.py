"""One FP8 scale for each column of each group of rows. Programs take tiles, not groups, so skew costs nothing."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import aligned, at, cdiv, span, strided
from anymoe.kernels.fp8.scaling import magnitude, scales_kernel
from anymoe.kernels.launch import launch
from anymoe.kernels.routing.schedule import Schedule
from anymoe.operands import Rows, source

_COLS, _WARPS = 128, 4
_MOST_PROGRAMS = 2**22  # AMD launches at most 2^32 threads


@triton.jit
def place(job, tiles, col_blocks, GATHERS: tl.constexpr):
    """A job's tile and block of columns. A gather, which reads each token k times, goes stripe by stripe."""
    return (job % tiles, job // tiles) if GATHERS else (job // col_blocks, job % col_blocks)


@triton.jit
def load_tile(x, order, table, tile, col, width, TOP_K: tl.constexpr, ROWS: tl.constexpr):
    """A scheduled tile's group, and its rows in fp32, zero past its end. With `order`, row r is x[order[r] // k]."""
    entry, lane = table + at(tile, 3), tl.arange(0, ROWS)
    row, live = tl.load(entry + 1).to(tl.int64) + lane, lane < tl.load(entry + 2)
    if order is not None:
        row = tl.load(order + row, live, other=0) // TOP_K
    pointers = x[0] + at(row, x[1])[:, None] + at(col, x[2])[None, :]
    return tl.load(entry), tl.load(pointers, live[:, None] & (col < width)[None, :], other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tiles"], do_not_specialize_on_alignment=["table", "total"])
def column_amax_kernel(
    x, order, table, total, largest, tiles, width, TOP_K: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """`largest[g, c] = max |x[rows of g, c]|`. An integer maximum gives the same bits in any order."""
    col_blocks = tl.cdiv(width, COLS)
    for job in range(tl.program_id(0), tiles * col_blocks, tl.num_programs(0)):
        tile, col_block = place(job, tiles, col_blocks, order is not None)
        if tile < tl.load(total):
            col = span(col_block, COLS)
            group, block = load_tile(x, order, table, tile, col, width, TOP_K, ROWS)
            tl.atomic_max(largest + at(group, width) + col, tl.max(magnitude(block), 0), col < width, sem="relaxed")


def column_scales(
    rows: Rows, tiles: Schedule, q: torch.Tensor, power_of_two: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The multipliers that quantize the rows to q's type, and the scales that undo them. Both are [G, width]."""
    (x, order, top_k), width = source(rows), rows.shape[1]
    largest = x.new_zeros(len(tiles.offsets) - 1, width, dtype=torch.int32)
    cols = _COLS if x.stride(1) == 1 and aligned(x) else 16
    launch(
        column_amax_kernel, (min(tiles.most * cdiv(width, cols), _MOST_PROGRAMS),),
        strided(x), order, tiles.table, tiles.total, largest, tiles.most, width, top_k, tiles.rows, cols,
        num_warps=_WARPS,
    )  # fmt: skip
    multipliers, scales = (x.new_empty(largest.shape, dtype=torch.float32) for _ in range(2))
    launch(
        scales_kernel,
        (cdiv(largest.numel(), 512),),
        largest,
        multipliers,
        scales,
        q,
        largest.numel(),
        power_of_two,
        512,
    )
    return multipliers, scales
