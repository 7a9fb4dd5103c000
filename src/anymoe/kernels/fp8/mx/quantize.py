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


@triton.jit
def _dealt():
    """128 rows in the order that gives each of four warps one span of 32, whose largest it then finds alone."""
    place = tl.arange(0, 128)
    return place // 4 % 4 * 32 + place // 16 * 4 + place % 4


@triton.jit
def _in_order(block):
    return block.reshape(8, 4, 4, block.shape[1]).permute(1, 0, 2, 3).reshape(block.shape)


@triton.jit(do_not_specialize=["tiles"], do_not_specialize_on_alignment=["table", "total"])
def mx_quantize_kernel(
    x, order, table, total, by_row, by_column, tiles, width, TOP_K: tl.constexpr, COLS: tl.constexpr
):
    """Reads a tile's rows once, for either direction or both. With `order`, row r is x[order[r] // k]."""
    tile, col_block = place(tl.program_id(0), tiles, tl.cdiv(width, COLS), order is not None)
    if tile < tl.load(total):
        entry, lane, col = table + at(tile, 3), _dealt()[:, None], span(col_block, COLS)[None, :]
        row, live = tl.load(entry + 1).to(tl.int64) + lane, lane < tl.load(entry + 2)
        if order is not None:
            row = tl.load(order + row, live, other=0) // TOP_K
        block = _in_order(tl.load(x[0] + at(row, x[1]) + at(col, x[2]), live & (col < width), other=0.0))
        store_by_row(by_row, tile, block, 0, col_block * COLS, width)
        store_by_column(by_column, tile, block, 0, col_block * COLS, width)


def mx_quantize(rows: Rows, groups: Groups, by_row: bool, by_column: bool) -> Microscaled:
    """[R,H], for products that sum along its rows, along its columns, or both."""
    (x, order, top_k), (count, width) = source(rows), rows.shape
    result = empty_microscaled(x, count, width, len(groups.offsets) - 1, by_row, by_column)
    if not (by_row or by_column):
        return result
    tiles, cols = schedule(groups, count, 128), 64 if x.stride(1) == 1 and aligned(x) else 32
    launch(
        mx_quantize_kernel, (tiles.most * cdiv(width, cols),), strided(x), order, tiles.table, tiles.total,
        strided(result.by_row), strided(result.by_column), tiles.most, width, top_k, cols,
    )  # fmt: skip
    return result


@triton.jit
def mx_weights_kernel(b, blocks, K, N, lines, RUN: tl.constexpr, LINES: tl.constexpr, DEALT: tl.constexpr):
    """Some lines of one step. With `RUN`, runs of so many lines come from the two halves of b's columns in turn."""
    steps, job = tl.cdiv(K, 128), tl.program_id(0)
    outer, first = job // (lines // LINES), job % (lines // LINES) * LINES
    if RUN is None:
        col = first + tl.arange(0, LINES)
        inside = col < N
    else:
        within = first // (2 * RUN) * RUN + first % RUN + tl.arange(0, LINES)
        col, inside = within + first // RUN % 2 * (N // 2), within < N // 2
    k = at(outer % steps, 128) + (_dealt() if DEALT else tl.arange(0, 128))[:, None]
    pointers = b[0] + at(outer // steps, b[1]) + at(k, b[2]) + at(col, b[3])[None, :]
    block = tl.load(pointers, (k < K) & inside[None, :], other=0.0)
    store_by_column(blocks, outer, _in_order(block) if DEALT else block, 0, first, lines)


def mx_weights(b: torch.Tensor, cols: int, paired: bool) -> torch.Tensor:
    """[G,K,N] as a row of blocks for each group and step, in whole tiles of `cols` as `tile_columns` has them."""
    G, K, N = b.shape
    steps, lines, each = cdiv(K, 128), cdiv(N, cols) * cols, 64 if aligned(b) else 32
    blocks = empty_blocks(b, G * steps, lines) if K else empty_blocks(b, G, lines).zero_()
    launch(
        mx_weights_kernel, (G * steps * (lines // each),), strided(b), strided(blocks), K, N, lines,
        cols // 2 if paired else None, each, b.stride(1) != 1,
    )  # fmt: skip
    return blocks
