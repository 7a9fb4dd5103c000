"""FP8 with a scale for each column of each group, in one kernel.

A program takes a stripe: some columns of one group. It finds their largest values, and then quantizes them from the
last row to the first, while a short stripe is still in L2. It takes many groups, or wide ones, to fill the GPU.
"""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import aligned, at, cdiv, span, strided
from anymoe.kernels.device import current_target
from anymoe.kernels.fp8.scaling import magnitude, multiplier_and_scale
from anymoe.kernels.launch import launch
from anymoe.kernels.routing.schedule import Schedule
from anymoe.operands import Scaled

_ROWS, _COLS, _WARPS = 256, 64, 8
_LONGEST = 1536  # rows of an average group. Longer stripes push each other out of L2


@triton.jit
def _read(x, start, count, row, col, width, ROWS: tl.constexpr, POLICY: tl.constexpr):
    rows = row + tl.arange(0, ROWS)
    pointers = x[0] + start + at(rows, x[2])[:, None] + at(col, x[3])[None, :]
    return tl.load(pointers, (rows < count)[:, None] & (col < width)[None, :], other=0.0, eviction_policy=POLICY)


@triton.jit
def _largest(x, start, count, col, width, ROWS: tl.constexpr):
    """As `magnitude` gives it. Magnitudes of 16 bits compare in that form too, in half the registers."""
    DTYPE: tl.constexpr = x[0].dtype.element_ty
    BITS: tl.constexpr = tl.int32 if tl.float32 == DTYPE else tl.int16
    UNSIGNED: tl.constexpr = 2 ** (DTYPE.primitive_bitwidth - 1) - 1
    largest = tl.zeros((ROWS, col.shape[0]), BITS)
    for row in tl.range(0, count, ROWS, num_stages=1):
        block = _read(x, start, count, row, col, width, ROWS, "")
        largest = tl.maximum(largest, block.to(BITS, bitcast=True) & UNSIGNED)
    return magnitude(tl.max(largest, 0).to(BITS).to(DTYPE, bitcast=True))


@triton.jit(do_not_specialize=["groups"], do_not_specialize_on_alignment=["offsets", "firsts"])
def quantize_stripes_kernel(
    x, offsets, firsts, q, scales, groups, height, width, CHUNK: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """x is a stack [G, height, width], and q becomes its transpose.

    With `offsets`, they cut x's rows into groups, q is as in `quantize_chunks`, and `firsts` has their first chunks.
    """
    stripes, lane = tl.cdiv(width, COLS), tl.arange(0, ROWS)
    for job in range(tl.program_id(0), groups * stripes, tl.num_programs(0)):
        group, col = job // stripes, span(job % stripes, COLS)
        if offsets is None:
            start, count = at(group, x[1]), height
        else:
            tl.static_assert(ROWS % CHUNK == 0)
            top = tl.load(offsets + group)
            start, count = at(top, x[2]), tl.load(offsets + group + 1) - top
        multiplier, scale = multiplier_and_scale(_largest(x, start, count, col, width, ROWS), q.dtype.element_ty, False)
        tl.store(scales + at(group, width) + col, scale, col < width)

        for back in tl.range(0, tl.cdiv(count, ROWS), num_stages=1):
            row = (tl.cdiv(count, ROWS) - 1 - back) * ROWS
            block = _read(x, start, count, row, col, width, ROWS, "evict_first").to(tl.float32) * multiplier[None, :]
            if offsets is None:
                places, written = (at(group, width) + col)[None, :] * height + row + lane[:, None], lane < count - row
            else:
                chunk = tl.load(firsts + group).to(tl.int64) + row // CHUNK + lane // CHUNK
                places = (chunk[:, None] * width + col[None, :]) * CHUNK + (lane % CHUNK)[:, None]
                written = lane // CHUNK * CHUNK < count - row
            inside = written[:, None] & (col < width)[None, :]
            tl.store(q + places, block.to(q.dtype.element_ty), inside, eviction_policy="evict_first")


def _launch(x: torch.Tensor, q: torch.Tensor, offsets: torch.Tensor | None, tiles: Schedule | None) -> torch.Tensor:
    """Returns the scales."""
    G, width = len(x) if offsets is None else len(offsets) - 1, x.shape[-1]
    scales = x.new_empty(G, width, dtype=torch.float32)
    rows, cols = (_ROWS, _COLS) if x.stride(-1) == 1 and x.itemsize == 2 and aligned(x, q) else (128, 16)
    operands = ((x, 0, *x.stride()), offsets, tiles.offsets) if tiles else (strided(x), None, None)
    height, chunk = (None, tiles.rows) if tiles else (x.shape[1], 0)
    grid = (min(G * cdiv(width, cols), 2 * current_target().processors),)
    launch(quantize_stripes_kernel, grid, *operands, q, scales, G, height, width, chunk, rows, cols, num_warps=_WARPS)
    return scales


def quantize_stack(b: torch.Tensor, fp8: torch.dtype) -> Scaled:
    """[G,K,N] -> the same, contiguous along K, and scales [G,N]."""
    q = b.new_empty(b.mT.shape, dtype=fp8)
    return Scaled(q.mT, _launch(b, q, None, None), b.dtype)


def stripes_pay(x: torch.Tensor, groups: int) -> bool:
    """For the rows of x, in so many groups."""
    return x.shape[0] <= _LONGEST * groups and groups * x.shape[1] >= 4 * _COLS * current_target().processors


def chunks_by_stripes(x: torch.Tensor, offsets: torch.Tensor, tiles: Schedule, q: torch.Tensor) -> Scaled:
    """`quantize_chunks` into q."""
    return Scaled(q, _launch(x, q, offsets, tiles), x.dtype)
