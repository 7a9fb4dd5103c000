"""FP8 with one scale a row, optionally while copying tokens into expert order."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import aligned, at, cdiv, next_power_of_2, span, strided
from anymoe.kernels.fp8.scaling import magnitude, multiplier_and_scale
from anymoe.kernels.launch import launch
from anymoe.operands import Gathered, Rows, Scaled

_WIDEST, _BLOCK, _WARPS = 8192, 8192, 8


@triton.jit
def _destination(inverse, row, live, choice, TOP_K: tl.constexpr):
    if inverse is None:
        to = tl.where(live, row, -1)
    else:
        to = tl.load(inverse + row * TOP_K + choice, live, other=-1).to(tl.int64)
    return to


@triton.jit(do_not_specialize=["rows"])
def quantize_rows_kernel(
    x, inverse, q, scales, rows, width,
    TOP_K: tl.constexpr, POWER_OF_TWO: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """Quantizes each row of x once, and writes it to the same row of q or, as `spread` does, to rows `inverse[row]`.

    A program reads its rows twice. They are few enough that the second read comes from the cache.
    """
    row = span(tl.program_id(0), ROWS)
    live, source = row < rows, x[0] + at(row, x[1])[:, None]
    largest = tl.zeros((ROWS,), tl.int32)
    for block in range(tl.cdiv(width, COLS)):
        col = span(block, COLS)[None, :]
        values = tl.load(source + at(col, x[2]), live[:, None] & (col < width), other=0.0)
        largest = tl.maximum(largest, tl.max(magnitude(values), 1))
    multiplier, scale = multiplier_and_scale(largest, q.dtype.element_ty, POWER_OF_TWO)

    for block in range(tl.cdiv(width, COLS)):
        col = span(block, COLS)[None, :]
        values = tl.load(source + at(col, x[2]), live[:, None] & (col < width), other=0.0)
        values = (values.to(tl.float32) * multiplier[:, None]).to(q.dtype.element_ty)
        for choice in tl.static_range(TOP_K):
            to = _destination(inverse, row, live, choice, TOP_K)[:, None]
            tl.store(q + at(to, width) + col, values, (to >= 0) & (col < width))
    for choice in tl.static_range(TOP_K):
        to_row = _destination(inverse, row, live, choice, TOP_K)
        tl.store(scales + to_row, scale, to_row >= 0)


def quantize_rows(source: Rows, fp8: torch.dtype, power_of_two: bool = False) -> Scaled:
    """[R,H] -> [R,H] and [R]. Gathered rows past the last group are left unwritten."""
    x, inverse = (source.tokens, source.inverse) if isinstance(source, Gathered) else (source, None)
    (T, H), count, top_k = x.shape, source.shape[0], 1 if inverse is None else inverse.shape[1]
    q, scales = x.new_empty(count, H, dtype=fp8), x.new_empty(count, dtype=torch.float32)
    shrink = 1 if x.stride(1) == 1 and aligned(x, q) else 4
    cols = min(_WIDEST // shrink, max(256, next_power_of_2(H)))
    rows = max(1, _BLOCK // shrink // cols)
    launch(
        quantize_rows_kernel,
        (cdiv(T, rows),),
        strided(x),
        inverse,
        q,
        scales,
        T,
        H,
        top_k,
        power_of_two,
        rows,
        cols,
        num_warps=_WARPS,
    )
    return Scaled(q, scales, x.dtype)
