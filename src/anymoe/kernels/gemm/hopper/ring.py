"""What the loading and the multiplying warps share: the ring of stages between them, and the order of the tiles.

A tile is [128, 256]. Two warpgroups each sum 64 of its rows, in steps of 64. A stage holds one step's operands. Its
`full` barrier opens when they have arrived, and its `empty` one when both warpgroups have read them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymoe.kernels.addressing import swizzle

STAGES = gl.constexpr(4)
LEAST_STEPS = gl.constexpr(4)  # a tile is stored in quarters, one during each of the next tile's first steps
FAR = gl.constexpr(2**30)  # the rows of a ragged descriptor: a group is placed at their end, so that it ends with them

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in Triton 3.7


class Form(NamedTuple):
    """What a kernel is compiled for."""

    reduces: bool  # the groups cut the sum, as in `ragged_reduction`; otherwise the rows, as in `ragged_rows`
    k_contiguous: bool  # b is stored [N,K]
    gathers: str  # "a" or "b" if that operand still holds tokens
    top_k: int
    programs: int
    further: int = 0  # steps that follow the product's own, for a low-rank term


@gluon.jit
def advance(stage, phase):
    last = stage == STAGES - 1
    return gl.where(last, 0, stage + 1), phase ^ last.to(gl.int32)


@gluon.jit
def read_group(sizes, group, FORM: gl.constexpr):
    """A group's first row and row count, and its result's rows, tiles and steps."""
    offsets, _, M, N, K = sizes
    start = gl.load(offsets + group)
    count = gl.load(offsets + group + 1) - start
    rows, depth = (M, count) if FORM.reduces else (count, K)
    steps = gl.maximum(gl.cdiv(depth, 64) + FORM.further, LEAST_STEPS)
    return start, count, rows, gl.cdiv(rows, 128) * gl.cdiv(N, 256), steps


@gluon.jit
def place(tile, rows, sizes):
    """A tile's first row in its group's result, and its column number."""
    row_tile, col_tile = swizzle(tile, gl.cdiv(rows, 128), gl.cdiv(sizes[3], 256))
    return row_tile * 128, col_tile


@gluon.jit
def first_of_next_group(first, tiles, FORM: gl.constexpr):
    """The programs take the tiles of all groups in turn, so no table of tiles is needed.

    A loop over a group's tiles must use `first` in its body. Triton 3.6 never updates a value that only bounds a loop.
    """
    return (first + FORM.programs - tiles % FORM.programs) % FORM.programs
