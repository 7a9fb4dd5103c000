"""The FP8 operands of a weight gradient.

FP8 tensor cores want the summed dimension contiguous, and here that is the ragged one. So each group's rows are cut
into chunks of one GEMM step, padded with zeros, and every chunk is stored transposed: [chunks, width, rows of a chunk].
"""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import aligned, at, cdiv, span, strided
from anymoe.kernels.fp8.column_scales import column_scales, load_tile, place
from anymoe.kernels.fp8.quantize_stripes import chunks_by_stripes, stripes_pay
from anymoe.kernels.launch import launch
from anymoe.kernels.routing.schedule import Schedule
from anymoe.operands import Rows, Scaled, source

_COLS, _WARPS = 128, 8


@triton.jit(do_not_specialize=["tiles"], do_not_specialize_on_alignment=["table", "total"])
def quantize_chunks_kernel(
    x, order, table, total, multipliers, q, tiles, width, TOP_K: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    tile, col_block = place(tl.program_id(0), tiles, tl.cdiv(width, COLS), order is not None)
    if tile < tl.load(total):
        col = span(col_block, COLS)
        group, block = load_tile(x, order, table, tile, col, width, TOP_K, ROWS)
        block *= tl.load(multipliers + at(group, width) + col, col < width, other=0.0)[None, :]
        pointers = q + (at(tile, width) + col)[None, :] * ROWS + tl.arange(0, ROWS)[:, None]
        tl.store(pointers, block.to(q.dtype.element_ty), (col < width)[None, :])


def quantize_chunks(rows: Rows, offsets: torch.Tensor, tiles: Schedule, fp8: torch.dtype) -> Scaled:
    """One chunk for each tile of the groups that `offsets` cut, with scales [G, width]."""
    (x, order, top_k), width = source(rows), rows.shape[1]
    q = x.new_empty(tiles.most, width, tiles.rows, dtype=fp8)
    if order is None and stripes_pay(x, len(offsets) - 1):
        return chunks_by_stripes(x, offsets, tiles, q)
    multipliers, scales = column_scales(rows, tiles, q, False)
    cols = _COLS if x.stride(1) == 1 and aligned(x) else 32
    launch(
        quantize_chunks_kernel, (tiles.most * cdiv(width, cols),),
        strided(x), order, tiles.table, tiles.total, multipliers, q, tiles.most, width, top_k, tiles.rows, cols,
        num_warps=_WARPS,
    )  # fmt: skip
    return Scaled(q, scales, x.dtype)
