"""Copies tokens into expert order. The GEMMs gain more from descriptor loads than the copy costs."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, cdiv, span, strided
from anymoe.kernels.launch import launch
from anymoe.operands import Gathered, Operand, Scaled

_TOKENS, _COLS = 2, 512


@triton.jit(do_not_specialize=["tokens"])
def spread_kernel(x, inverse, rows, tokens, width, TOP_K: tl.constexpr, TOKENS: tl.constexpr, COLS: tl.constexpr):
    """`rows[inverse[t, j]] = x[t]` for every slot that is not skipped. Each token is read once."""
    col_blocks = tl.cdiv(width, COLS)
    token, col = span(tl.program_id(0) // col_blocks, TOKENS), span(tl.program_id(0) % col_blocks, COLS)
    live, inside = token < tokens, (col < width)[None, :]
    block = tl.load(x[0] + at(token, x[1])[:, None] + at(col, x[2])[None, :], live[:, None] & inside)
    for choice in tl.static_range(TOP_K):
        row = tl.load(inverse + token * TOP_K + choice, live, other=-1)
        tl.store(rows + at(row, width)[:, None] + col[None, :], block, (row >= 0)[:, None] & inside)


def spread(x: torch.Tensor, inverse: torch.Tensor, count: int | None = None) -> torch.Tensor:
    """[T,H] -> [count,H], by default T*k. Rows past the last group are left unwritten."""
    (T, H), top_k = x.shape, inverse.shape[1]
    rows = x.new_empty(T * top_k if count is None else count, H)
    grid = (cdiv(T, _TOKENS) * cdiv(H, _COLS),)
    launch(spread_kernel, grid, strided(x), inverse, rows, T, H, top_k, _TOKENS, _COLS)
    return rows


def copied(operand: Operand) -> torch.Tensor | Scaled:
    """The operand for a kernel that cannot gather."""
    return spread(operand.tokens, operand.inverse, operand.shape[0]) if isinstance(operand, Gathered) else operand
