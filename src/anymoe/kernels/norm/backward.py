"""RMSNorm's backward pass: both gradients from one reading of the rows."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import aligned, at, cdiv, span
from anymoe.kernels.device import current_target
from anymoe.kernels.gemm.bias import group_sums
from anymoe.kernels.launch import launch
from anymoe.kernels.norm.forward import as_rows, as_weight, load_block, load_weight
from anymoe.kernels.norm.tiles import backward_programs, backward_tile


@triton.jit
def norm_sums_kernel(grad_y, x, weight, sums, width, COLS: tl.constexpr):
    """`sums[row] = sum(x * x), sum(grad_y * weight * x)`, for rows that are too wide for one program of the next."""
    row = tl.program_id(0)
    squares, products = tl.zeros((COLS,), tl.float32), tl.zeros((COLS,), tl.float32)
    for start in range(0, width, COLS):
        col = start + tl.arange(0, COLS)
        block, grad = load_block(x, row, col, col < width), load_block(grad_y, row, col, col < width)
        squares += block * block
        products += grad * tl.load(weight + col, col < width, other=0.0).to(tl.float32) * block
    tl.store(sums + at(row, 2), tl.sum(squares))
    tl.store(sums + at(row, 2) + 1, tl.sum(products))


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    grad_y, grad_total, x, weight, sums, grad_x, partial, rows, width, eps,
    ROWS: tl.constexpr, COLS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """With `unit = x * scale` and `g = grad_y * weight`: `grad_x = (g - unit * mean(g * unit)) * scale + grad_total`.

    A program walks down the rows while the next ones load, and sums `grad_y * unit` in registers for its one row of
    `partial` [programs, width]. It computes the scale again, which is free beside the loads.
    """
    cols = tl.program_id(1) * COLS + tl.arange(0, COLS)
    col, gain = cols[None, :], load_weight(weight, cols[None, :], width, ROWS)
    grad_gain = tl.zeros((ROWS, COLS), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        row = span(tile, ROWS)[:, None]
        inside = (row < rows) & (col < width)
        block, grad = load_block(x, row, col, inside), load_block(grad_y, row, col, inside)
        if sums is None:
            squares = tl.sum(block * block, 1, keep_dims=True)
            products = tl.sum(grad * gain * block, 1, keep_dims=True)
        else:
            squares = tl.load(sums + 2 * row, row < rows, other=0.0)
            products = tl.load(sums + 2 * row + 1, row < rows, other=0.0)
        scale = tl.where(row < rows, tl.rsqrt(squares / width + eps), 0.0)  # past the end it is infinite if eps is 0
        unit = block * scale
        result = (grad * gain - unit * (products * scale / width)) * scale
        if grad_total is not None:
            result += load_block(grad_total, row, col, inside)
        tl.store(grad_x + at(row, width) + col, result, inside)
        grad_gain += grad * unit
    if partial is not None:
        tl.store(partial + at(tl.program_id(0), width) + cols, tl.sum(grad_gain, 0), cols < width)


def norm_backward(
    grad_y: torch.Tensor,
    grad_total: torch.Tensor | None,
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    trains_weight: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The gradients of x [..., H], which is what was normalised, and of the weight."""
    width, target = int(x.shape[-1]), current_target()
    inputs, gain = [as_rows(tensor) for tensor in (grad_y, grad_total, x)], as_weight(weight, x)
    present = [matrix[0] for matrix in inputs if matrix is not None]
    tile = backward_tile(target, width, x.itemsize * len(present), aligned(*present, gain))
    rows, pieces = x.numel() // width, cdiv(width, tile.cols)
    programs = backward_programs(target, cdiv(rows, tile.rows), pieces)

    sums = x.new_empty(rows, 2, dtype=torch.float32) if pieces > 1 else None
    if sums is not None:
        launch(norm_sums_kernel, (rows,), inputs[0], inputs[2], gain, sums, width, tile.cols, num_warps=tile.warps)
    grad_x = x.new_empty(x.shape)
    partial = x.new_empty(programs, width, dtype=torch.float32) if trains_weight else None
    launch(
        norm_backward_kernel, (programs, pieces),
        *inputs, gain, sums, grad_x, partial, rows, width, eps,
        tile.rows, tile.cols, tile.stages, num_warps=tile.warps,
    )  # fmt: skip
    return grad_x, None if partial is None else group_sums(partial, None, dtype=weight.dtype)
