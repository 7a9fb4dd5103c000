"""Which tile a program takes next. Its loading warps decide, and leave a notice of each tile for the others.

The tiles of all groups are numbered in turn, so no table of them is needed. Programs that share an operand should read
it at the same time, while it is in L2. Where all tiles take equally long, fixed turns keep them in step. Elsewhere each
short tile would put a program further ahead, so in a long product it draws its next number from a counter.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

# A notice's fields: the tile's steps, or 0 after the last tile; its group's rows from its first on; its column number;
# its group; and where that group ends.
STEPS, ROWS_LEFT, COL_TILE, GROUP, END = map(gl.constexpr, range(5))
DRAWN = 2**36  # multiplications, about 200 µs. Below that, zeroing a counter costs the host more than it saves
_SCALAR = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


def fixed_turns(offsets: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The kernels' `counter` and `draws`. A counter that is not drawn from is any int32 tensor."""
    return offsets, 0


def turns_for(offsets: torch.Tensor, multiplications: int) -> tuple[torch.Tensor, int]:
    """The same, for tiles that take unequal times."""
    return (offsets.new_zeros(1), 1) if multiplications >= DRAWN else fixed_turns(offsets)


@gluon.jit
def read_group(sizes, group, FORM: gl.constexpr):
    """A group's first row and row count, and its result's rows and tiles."""
    offsets, _, M, N, _ = sizes
    start = gl.load(offsets + group)
    count = gl.load(offsets + group + 1) - start
    rows = M if FORM.reduces else count
    return start, count, rows, gl.cdiv(rows, 128) * gl.cdiv(N, 256)


@gluon.jit
def place(tile, rows, N):
    """A tile's first row in its group's result, and its column number.

    Tiles go down bands of about sixteen rows. Those that run together then cover a square, which reads least.
    """
    row_tiles, col_tiles = gl.cdiv(rows, 128), gl.cdiv(N, 256)
    most = gl.cdiv(row_tiles, gl.maximum((row_tiles + 8) // 16, 1))
    most = gl.minimum(gl.maximum(most, 1), 24)  # as it is already, but the checker cannot see that
    within = tile % (most * col_tiles)
    band = tile // (most * col_tiles) * most
    height = gl.minimum(row_tiles - band, most)
    return (band + within % height) * 128, within // height


@gluon.jit
def next_tile(tile, turns, FORM: gl.constexpr):
    """A program's first tile has its own number."""
    counter, draws = turns
    if draws != 0:
        tile = gl.atomic_add(counter, 1, sem="relaxed")
    return (tile & 2**30 - 1) + FORM.programs  # as in `told`, the mask is for the checker


@gluon.jit
def following(notice):
    """Four notices take turns. The loading warps are never that many tiles ahead of a reader."""
    return (notice + 1) & 3


@gluon.jit
def announce(ring, notice, fields):
    """Before the tile's first stage is claimed, whose `full` barrier publishes it."""
    for field in gl.static_range(len(fields)):
        ring[4].index(8 * notice + field).store(gl.full([1], fields[field], gl.int32, _SCALAR))
    return following(notice)


@gluon.jit
def told(ring, notice, FIELD: gl.constexpr):
    """The mask changes no value. It gives the checker a bound, which shared memory hides."""
    return ring[4].index(8 * notice + FIELD).load(_SCALAR).item() & (2**23 - 1 if FIELD == COL_TILE else 2**31 - 1)


@gluon.jit
def has_tile(ring, notice, stage, phase):
    mbarrier.wait(ring[2].index(stage), phase)
    return told(ring, notice, STEPS) > 0
