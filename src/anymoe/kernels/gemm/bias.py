"""What biases add to the backward pass: sums over each group's rows, and a term in the routing weights' gradient."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, cdiv, next_power_of_2, span, strided
from anymoe.kernels.launch import launch
from anymoe.kernels.routing.schedule import group_of
from anymoe.operands import Rows, Sorted, source

_ROWS, _COLS, _WARPS = 128, 64, 8


@triton.jit(do_not_specialize=["rows"])
def group_sums_kernel(
    x, order, weights, offsets, sums, rows, width, TOP_K: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    """One program sums some columns of a whole group, in fp32 and in a fixed order."""
    col_blocks = tl.cdiv(width, COLS)
    group, col = tl.program_id(0) // col_blocks, span(tl.program_id(0) % col_blocks, COLS)
    start = 0 if offsets is None else tl.load(offsets + group)
    count = rows if offsets is None else tl.load(offsets + group + 1) - start
    total, lane = tl.zeros((ROWS, COLS), tl.float32), tl.arange(0, ROWS)
    for first in range(0, count, ROWS):
        row, live, weight = tl.cast(start, tl.int64) + first + lane, lane < count - first, 1.0
        if order is not None:
            slot = tl.load(order + row, live, other=0).to(tl.int64)
            row, weight = slot // TOP_K, tl.load(weights + slot, live, other=0.0).to(tl.float32)[:, None]
        pointers = x[0] + at(row, x[1])[:, None] + at(col, x[2])[None, :]
        total += weight * tl.load(pointers, live[:, None] & (col < width)[None, :], other=0.0).to(tl.float32)
    tl.store(sums + at(group, width) + col, tl.sum(total, 0), col < width)


def group_sums(
    rows: Rows, offsets: torch.Tensor | None, weights: torch.Tensor | None = None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """[R,N] -> [G,N]; without offsets, [N]. Gathered rows come with their slots' `weights` [T,k]."""
    (x, order, top_k), (R, N), groups = source(rows), rows.shape, 1 if offsets is None else offsets.shape[0] - 1
    sums = x.new_empty((N,) if offsets is None else (groups, N), dtype=dtype)
    launch(
        group_sums_kernel, (groups * cdiv(N, _COLS),), strided(x), order,
        None if weights is None else weights.contiguous(), offsets, sums, R, N, top_k, _ROWS, _COLS, num_warps=_WARPS,
    )  # fmt: skip
    return sums


@triton.jit(do_not_specialize=["groups", "top_k"])
def bias_dots_kernel(
    grad, bias, inverse, offsets, dots, groups, top_k, width, CHOICES: tl.constexpr, COLS: tl.constexpr
):
    """One program a token."""
    token, choice, lane = tl.program_id(0), tl.arange(0, CHOICES), tl.arange(0, COLS)[None, :]
    row = tl.load(inverse + at(token, top_k) + choice, choice < top_k, other=-1)
    expert, total = group_of(offsets, groups, row), tl.zeros((CHOICES, COLS), tl.float32)
    for first in range(0, width, COLS):
        col, inside = first + lane.to(tl.int64), (row >= 0)[:, None] & (lane < width - first)
        values = tl.load(bias[0] + at(expert, bias[1])[:, None] + at(col, bias[2]), inside, other=0.0).to(tl.float32)
        pointers = grad[0] + at(token, grad[1]) + at(col, grad[2]) + tl.zeros((CHOICES, 1), tl.int64)
        total += values * tl.load(pointers, inside, other=0.0).to(tl.float32)
    tl.store(dots + at(token, top_k) + choice, tl.sum(total, 1), choice < top_k)


def bias_dots(grad: torch.Tensor, bias: torch.Tensor, slots: Sorted) -> torch.Tensor:
    """fp32 [T,k]: `grad[t] @ bias[e]` for each slot's expert e, and zero for a skipped slot."""
    (T, top_k), (G, H) = slots.inverse.shape, bias.shape
    dots, choices = grad.new_empty(T, top_k, dtype=torch.float32), next_power_of_2(top_k)
    launch(
        bias_dots_kernel, (T,), strided(grad), strided(bias), slots.inverse, slots.offsets, dots, G, top_k, H,
        choices, max(32, min(512, 2048 // choices)),
    )  # fmt: skip
    return dots
