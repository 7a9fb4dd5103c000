"""A dense product whose sums run in one order for any number of rows, as cuBLAS's do not."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import aligned, at, cdiv, dot, load_rows, load_rows_transposed, strided, swizzle
from anymoe.kernels.device import current_target, dot_precision
from anymoe.kernels.gemm.choose import dense_tile
from anymoe.kernels.launch import launch


@triton.jit(do_not_specialize=["M"])
def dense_kernel(
    x, weight, y, M, N, K, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr
):  # fmt: skip
    """`y = x @ weight.T`. The weights are the dot's left operand, since only the right one can be narrow."""
    row_tile, col_tile = swizzle(tl.program_id(0), tl.cdiv(M, ROWS), tl.cdiv(N, COLS))
    row, col = row_tile * ROWS, col_tile * COLS
    total = tl.zeros((COLS, ROWS), tl.float32)
    for k in range(0, K, DEPTH):
        left = load_rows(weight, 0, N, col, k, K, COLS, DEPTH)
        total = dot(left, load_rows_transposed(x, 0, M, row, k, K, ROWS, DEPTH), total, PRECISION)
    rows, cols = row + tl.arange(0, ROWS)[None, :], col + tl.arange(0, COLS)[:, None]
    tl.store(y + at(rows, N) + cols, total, (rows < M) & (cols < N))


def dense(x: torch.Tensor, weight: torch.Tensor, fp32: bool) -> torch.Tensor:
    """[M,K] x [N,K] -> [M,N], in `fp32` if so."""
    M, (N, K) = x.shape[0], weight.shape
    y, tile = x.new_empty(M, N, dtype=torch.float32 if fp32 else x.dtype), dense_tile(x.dtype, M, aligned(weight))
    launch(
        dense_kernel, (cdiv(M, tile.rows) * cdiv(N, tile.cols),),
        strided(x.contiguous()), strided(weight), y, M, N, K, *tile.block, dot_precision(current_target(), x.dtype),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return y
