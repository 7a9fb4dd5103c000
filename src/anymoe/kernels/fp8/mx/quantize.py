"""Quantizes what no kernel of ours makes: the weights, and the tokens as they are copied into expert order."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import aligned, at, cdiv, span, strided
from anymoe.kernels.fp8.column_scales import place
from anymoe.kernels.fp8.mx.blocks import store_by_column, store_by_row
from anymoe.kernels.launch import launch
from anymoe.kernels.routing.schedule import schedule
from anymoe.operands import Groups, Microscaled, Rows, empty_blocks, empty_microscaled, source


@triton.jit(do_not_specialize=["tiles"], do_not_specialize_on_alignment=["table", "total"])
def mx_quantize_kernel(
    x, order, table, total, by_row, by_column, tiles, width, TOP_K: tl.constexpr, COLS: tl.constexpr
):
    """Reads a tile's rows once, for either direction or both. With `order`, row r is x[order[r] // k]."""
    tile, col_block = place(tl.program_id(0), tiles, tl.cdiv(width, COLS), order is not None)
    if tile < tl.load(total):
        entry, col = table + at(tile, 3), span(col_block, COLS)
        start, count = tl.load(entry + 1).to(tl.int64), tl.load(entry + 2)
        for first in range(0, 128, 32):
            lane = first + tl.arange(0, 32)
            row = start + lane if order is None else tl.load(order + start + lane, lane < count, other=0) // TOP_K
            inside = (lane < count)[:, None] & (col < width)[None, :]
            block = tl.load(x[0] + at(row, x[1])[:, None] + at(col, x[2])[None, :], inside, other=0.0)
            store_by_row(by_row, tile, block, first, col_block * COLS, width)
            store_by_column(by_column, tile, block, first, col_block * COLS, width)


def mx_quantize(rows: Rows, groups: Groups, by_row: bool, by_column: bool) -> Microscaled:
    """[R,H], for products that sum along its rows, along its columns, or both."""
    (x, order, top_k), (count, width) = source(rows), rows.shape
    result = empty_microscaled(x, count, width, len(groups.offsets) - 1, by_row, by_column)
    if not (by_row or by_column):
        return result
    tiles, cols = schedule(groups, count, 128), 128 if x.stride(1) == 1 and aligned(x) else 32
    launch(
        mx_quantize_kernel, (tiles.most * cdiv(width, cols),), strided(x), order, tiles.table, tiles.total,
        strided(result.by_row), strided(result.by_column), tiles.most, width, top_k, cols,
    )  # fmt: skip
    return result


@triton.jit
def mx_weights_kernel(b, blocks, K, N, lines, RUN: tl.constexpr, DEPTH: tl.constexpr):
    """64 lines of one step. With `RUN`, runs of so many lines come from the two halves of b's columns in turn."""
    steps, job = tl.cdiv(K, 128), tl.program_id(0)
    outer, first_line = job // (lines // 64), job % (lines // 64) * 64
    if RUN is None:
        col = first_line + tl.arange(0, 64)
        inside = col < N
    else:
        within = first_line // (2 * RUN) * RUN + first_line % RUN + tl.arange(0, 64)
        col, inside = within + first_line // RUN % 2 * (N // 2), within < N // 2
    corner = b[0] + at(outer // steps, b[1]) + at(col, b[3])[None, :]
    for first in range(0, 128, DEPTH):
        k = outer % steps * 128 + first + tl.arange(0, DEPTH)[:, None]
        block = tl.load(corner + at(k, b[2]), (k < K) & inside[None, :], other=0.0)
        store_by_column(blocks, outer, block, first, first_line, lines)


def mx_weights(b: torch.Tensor, cols: int, paired: bool) -> torch.Tensor:
    """[G,K,N] as a row of blocks for each group and step, in whole tiles of `cols` as `tile_columns` has them."""
    G, K, N = b.shape
    steps, lines = cdiv(K, 128), cdiv(N, cols) * cols
    blocks = empty_blocks(b, G * steps, lines) if K else empty_blocks(b, G, lines).zero_()
    launch(
        mx_weights_kernel, (G * steps * (lines // 64),), strided(b), strided(blocks), K, N, lines,
        cols // 2 if paired else None, 128 if aligned(b) and b.itemsize == 2 else 32, num_warps=8,
    )  # fmt: skip
    return blocks
