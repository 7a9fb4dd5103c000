"""The further step of a portable kernel's sum."""

from typing import Any

import triton
import triton.language as tl

from anymoe.kernels.addressing import at, dot, strided
from anymoe.operands import LowRank


def term_of(term: LowRank | None) -> tuple[Any, int]:
    """As a kernel takes it, and its rank."""
    return (None, 0) if term is None else ((term.rows, strided(term.factor)), term.factor.shape[1])


@triton.jit
def term_blocks(term, group, row, live, cols, inside, first, RANK: tl.constexpr):
    """Sixteen ranks of the rows [rows, 16] and of the factor [16, cols]."""
    low, factor = term
    rank = first + tl.arange(0, 16)
    rows = tl.load(low + at(row, (RANK + 15) // 16 * 16)[:, None] + rank[None, :], live[:, None], other=0.0)
    pointers = factor[0] + at(group, factor[1]) + at(rank, factor[2])[:, None] + at(cols, factor[3])[None, :]
    return rows, tl.load(pointers, (rank < RANK)[:, None] & inside[None, :], other=0.0).to(rows.dtype)


@triton.jit
def add_term(total, term, group, row, live, cols, inside, RANK: tl.constexpr, PRECISION: tl.constexpr):
    """To a transposed tile [cols, rows]."""
    if RANK > 0:  # unrolled, each step would take its own tensor memory in Triton 3.6
        for first in tl.range(0, RANK, 16, num_stages=1):
            rows, factor = term_blocks(term, group, row, live, cols, inside, first, RANK)
            total = dot(factor.T, rows.T, total, PRECISION)
    return total
