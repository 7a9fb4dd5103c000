"""A dense layer for one token, with the residual sum and the norm before it.

Every program repeats that sum and norm while its weights are on their way, which costs less than a launch.
"""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, cdiv, next_power_of_2, span, strided
from anymoe.kernels.device import current_target
from anymoe.kernels.launch import launch

_BLOCK = 8192  # weights of one program


@triton.jit
def _vector(vector, col, K: tl.constexpr):
    return tl.load(vector[0] + at(col, vector[-1]), col < K, other=0.0).to(tl.float32)


@triton.jit
def matvec_kernel(
    x, residual, gain, eps, weight, bias, y, normed, total, N, K: tl.constexpr, ROWS: tl.constexpr
):  # fmt: skip
    """`y = weight @ normed + bias`, for a weight [N,K]. The first program also stores `normed` and `total`."""
    row, col = span(tl.program_id(0), ROWS), tl.arange(0, triton.next_power_of_2(K))[None, :]
    pointers = weight[0] + at(row, weight[1])[:, None] + at(col, weight[2])
    block = tl.load(pointers, (row < N)[:, None] & (col < K), other=0.0, eviction_policy="evict_first")
    col += tl.zeros((ROWS, 1), tl.int32)  # in the block's layout, or it would go through shared memory
    vector = _vector(x, col, K)
    if residual is not None:
        stores = (row == 0)[:, None] & (col < K)
        vector = (vector + _vector(residual, col, K)).to(total.dtype.element_ty).to(tl.float32)
        tl.store(total + col, vector, stores)
        scale = tl.rsqrt(tl.sum(vector * vector, 1, keep_dims=True) / K + eps)
        vector = (vector * scale * _vector(gain, col, K)).to(normed.dtype.element_ty).to(tl.float32)
        tl.store(normed + col, vector, stores)
    sums = tl.sum(block.to(tl.float32) * vector, 1)
    if bias is not None:
        sums += tl.load(bias[0] + at(row, bias[1]), row < N, other=0.0).to(tl.float32)
    tl.store(y + row, sums, row < N)


def matvec(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    gain: torch.Tensor | None,
    eps: float,
    fp32: bool,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """`anymoe.ops.matvec.matvec` on checked arguments."""
    N, K = weight.shape
    y = x.new_empty(1, N, dtype=torch.float32 if fp32 else x.dtype)
    normed, total = (None if residual is None else x.new_empty(1, K) for _ in range(2))
    width = next_power_of_2(K)
    rows = max(1, min(_BLOCK // width, next_power_of_2(cdiv(N, 4 * current_target().processors))))
    launch(
        matvec_kernel, (cdiv(N, rows),),
        strided(x), strided(residual), strided(gain), eps, strided(weight), strided(bias), y, normed, total, N, K, rows,
        num_warps=max(1, min(8, width // 512)),
    )  # fmt: skip
    return y, normed, total
