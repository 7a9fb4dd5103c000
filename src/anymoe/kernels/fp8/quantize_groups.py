"""FP8 with one scale for each column of each group of rows, written so that the rows are contiguous."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import aligned, at, cdiv, span, strided
from anymoe.kernels.fp8.column_scales import column_scales
from anymoe.kernels.launch import launch
from anymoe.kernels.routing.schedule import group_of, schedule
from anymoe.operands import Groups, Scaled

_ROWS, _COLS, _WARPS = 128, 64, 8


@triton.jit(do_not_specialize=["groups", "rows"])
def group_of_row_kernel(offsets, group_of_row, groups, rows, BLOCK: tl.constexpr):
    row = span(tl.program_id(0), BLOCK)
    tl.store(group_of_row + row, group_of(offsets, groups, row), row < rows)


@triton.jit(do_not_specialize=["groups"])
def quantize_groups_kernel(
    x, group_of_row, multipliers, q, groups, rows, width, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """`q[c, r] = x[r, c] * multipliers[group_of_row[r], c]`, and zero past the last group.

    The tiles ignore the groups' bounds, which keeps their one-byte stores aligned and wide.
    """
    col_blocks = tl.cdiv(width, COLS)
    top, col = at(tl.program_id(0) // col_blocks, ROWS), span(tl.program_id(0) % col_blocks, COLS)
    row = top + tl.arange(0, ROWS)
    inside = (row < rows)[:, None] & (col < width)[None, :]
    block = tl.load(x[0] + at(row, x[1])[:, None] + at(col, x[2])[None, :], inside, other=0.0).to(tl.float32)

    first, last = tl.load(group_of_row + top), tl.load(group_of_row + tl.minimum(top + ROWS, rows) - 1)
    if (first == last) & (first < groups):  # most tiles lie within one group
        block *= tl.load(multipliers + at(first, width) + col, col < width, other=0.0)[None, :]
    else:
        group = tl.load(group_of_row + row, row < rows, other=groups)[:, None]
        live = inside & (group < groups)
        block = tl.where(live, block * tl.load(multipliers + at(group, width) + col[None, :], live, other=0.0), 0.0)
    tl.store(q + at(col, rows)[None, :] + row[:, None], block.to(q.dtype.element_ty), inside)


def quantize_groups(x: torch.Tensor, groups: Groups, fp8: torch.dtype, power_of_two: bool = False) -> Scaled:
    """[R,C] -> [R,C] with strides (1, R), and [G,C]."""
    R, C = x.shape
    q = x.new_empty(C, R, dtype=fp8)
    multipliers, scales = column_scales(x, schedule(groups, R, 128), q, power_of_two)
    group_of_row = x.new_empty(R, dtype=torch.int32)
    launch(group_of_row_kernel, (cdiv(R, 256),), groups.offsets, group_of_row, len(scales), R, 256)
    rows, cols = (_ROWS, _COLS) if x.stride(1) == 1 and aligned(x, q) else (64, 32)
    launch(
        quantize_groups_kernel,
        (cdiv(R, rows) * cdiv(C, cols),),
        strided(x),
        group_of_row,
        multipliers,
        q,
        len(scales),
        R,
        C,
        rows,
        cols,
        num_warps=_WARPS,
    )
    return Scaled(q.mT, scales, x.dtype)
