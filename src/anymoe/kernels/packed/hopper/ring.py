"""What the loading and the multiplying warps share: the ring of stages between them, and the order of the tiles.

A tile is 256 columns of up to `Form.rows` rows, and each of two warpgroups sums 128 of the columns. A stage is 128
terms of the sum: the rows in two blocks, and for each warpgroup 128 lines of 128 codes in int16 words, with scales.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymoe.kernels.addressing import at, swizzle

RANKS = gl.constexpr(32)  # of a low-rank term in a stage: its factor takes the words' place


class Form(NamedTuple):
    """What a kernel is compiled for."""

    K: int
    N: int
    across: bool  # the sum runs across the lines of codes, as the input's gradient does
    rank: int
    rows: int
    stages: int
    top_k: int
    shuffles: int  # the planes of the product that reads the result, or 0
    programs: int


@gluon.jit
def advance(stage, phase, FORM: gl.constexpr):
    last = stage == FORM.stages - 1
    return gl.where(last, 0, stage + 1), phase ^ last.to(gl.int32)


@gluon.jit
def read_tile(table, tile, row_tiles, FORM: gl.constexpr):
    """Its group, first row, row count and column number. Past the last tile, those of the last."""
    COL_TILES: gl.constexpr = (FORM.N + 255) // 256
    row_tile, col_tile = swizzle(gl.minimum(tile, row_tiles * COL_TILES - 1), row_tiles, COL_TILES)
    entry = table + at(row_tile, 3)
    return gl.load(entry), gl.load(entry + 1), gl.load(entry + 2), col_tile


@gluon.jit
def columns(lane, half_tile, N: gl.constexpr, ACT: gl.constexpr):
    """As `tile_columns`, for a warpgroup's 128 lanes."""
    if ACT.paired:
        within = half_tile * 64 + lane % 64
        cols, inside = within + lane // 64 * (N // 2), within < N // 2
    else:
        cols = half_tile * 128 + lane
        inside = cols < N
    return cols, inside
