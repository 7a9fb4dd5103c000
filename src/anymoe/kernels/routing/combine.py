"""Sums each token's rows. Gathering them, rather than scattering with atomics, fixes the order of the sum."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, cdiv, span
from anymoe.kernels.launch import launch

_TOKENS, _COLS = 2, 512


@triton.jit(do_not_specialize=["tokens", "bound"])
def combine_kernel(
    rows, index, weights, y, tokens, bound, width, y_stride,
    TOP_K: tl.constexpr, SORTED: tl.constexpr, TOKENS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """`y[t] = sum(weights[t, j] * rows[r])` over the slots whose `index[t, j]` is in [0, bound).

    r is that index when the rows are sorted, and otherwise the slot's own number.
    """
    col_blocks = tl.cdiv(width, COLS)
    token, col = span(tl.program_id(0) // col_blocks, TOKENS), span(tl.program_id(0) % col_blocks, COLS)
    live, inside = token < tokens, (col < width)[None, :]
    total = tl.zeros((TOKENS, COLS), tl.float32)
    for choice in tl.static_range(TOP_K):
        slot = token * TOP_K + choice
        value = tl.load(index + slot, live, other=0).to(tl.int64)
        valid = live & (value >= 0) & (value < bound)
        row = value if SORTED else slot
        block = tl.load(rows + at(row, width)[:, None] + col[None, :], valid[:, None] & inside, other=0.0)
        block = block.to(tl.float32)
        if weights is not None:
            block *= tl.load(weights + slot, valid, other=0.0).to(tl.float32)[:, None]
        total += block
    tl.store(y + at(token, y_stride)[:, None] + col[None, :], total, live[:, None] & inside)


def _launch(
    rows: torch.Tensor,
    index: torch.Tensor,
    bound: int,
    weights: torch.Tensor | None,
    is_sorted: bool,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    (T, top_k), H = index.shape, rows.shape[1]
    y = rows.new_empty(T, H) if out is None else out
    weights = None if weights is None else weights.contiguous()
    grid = (cdiv(T, _TOKENS) * cdiv(H, _COLS),)
    launch(combine_kernel, grid, rows, index, weights, y, T, bound, H, y.stride(0), top_k, is_sorted, _TOKENS, _COLS)
    return y


def combine(
    rows: torch.Tensor, inverse: torch.Tensor, weights: torch.Tensor | None = None, out: torch.Tensor | None = None
) -> torch.Tensor:
    """[T*k,H] in expert order -> [T,H]. `out` may be some columns of a wider tensor."""
    return _launch(rows, inverse, rows.shape[0], weights, True, out)


def combine_unsorted(rows: torch.Tensor, ids: torch.Tensor, experts: int, weights: torch.Tensor) -> torch.Tensor:
    """[T*k,H] in slot order -> [T,H]."""
    return _launch(rows, ids, experts, weights, False)
