"""Stores a warpgroup's half of a tile, and its activation."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anymoe.kernels.activation import activate
from anymoe.kernels.addressing import at, halves
from anymoe.kernels.packed.hopper.ring import columns
from anymoe.kernels.packed.order import shuffled

STORED_ROWS = gl.constexpr(32)  # at a time. More would take the shared memory of a stage


@gluon.jit
def _put(matrix, start, count, half_tile, block, WIDTH: gl.constexpr, ACT: gl.constexpr):
    """Through shared memory, which turns the block round. With ACT, its columns are those of `columns`."""
    COLS: gl.constexpr = block.shape[1]
    WIDE: gl.constexpr = gl.BlockedLayout([1, 8], [256 // COLS, COLS // 8], [4, 1], [1, 0])
    row, lane = gl.arange(0, block.shape[0], gl.SliceLayout(1, WIDE)), gl.arange(0, COLS, gl.SliceLayout(0, WIDE))
    if ACT is None:
        cols = half_tile * COLS + lane
        inside = cols < WIDTH
    else:
        cols, inside = columns(lane, half_tile, WIDTH, ACT)
    buffer = gl.allocate_shared_memory(block.dtype, block.shape, gl.NVMMASharedLayout(128, 16, rank=2), block)
    pointers = matrix + at(start, WIDTH) + (row[:, None] * WIDTH + cols[None, :])
    gl.store(pointers, buffer.load(WIDE), (row < count)[:, None] & inside[None, :])


@gluon.jit
def store(pre, c, start, count, half_tile, total, FORM: gl.constexpr, ACT: gl.constexpr):
    """`total` is [128, rows]."""
    DTYPE: gl.constexpr = c.dtype.element_ty
    parts = halves(total) if total.shape[1] > STORED_ROWS else (total,)
    if total.shape[1] > 2 * STORED_ROWS:
        parts = halves(parts[0]) + halves(parts[-1])
    for part in gl.static_range(len(parts)):
        block, first, left = parts[part].permute(1, 0), start + STORED_ROWS * part, count - STORED_ROWS * part
        if pre is not None:
            _put(pre, first, left, half_tile, block.to(DTYPE), FORM.N, ACT)
        out = activate(block, ACT, DTYPE)
        if FORM.shuffles != 0:
            out = shuffled(out, FORM.shuffles)
        _put(c, first, left, half_tile, out, FORM.N // 2 if ACT.gated else FORM.N, None)
