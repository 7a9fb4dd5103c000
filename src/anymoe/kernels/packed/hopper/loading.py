"""The warps that fill the ring. They also convert the scales, which takes any alignment and spares the other warps."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from anymoe.kernels.addressing import at
from anymoe.kernels.gemm.hopper.loading import WIDE, copy_async, load_async
from anymoe.kernels.gemm.hopper.ring import barrier
from anymoe.kernels.packed.dequantize import factors
from anymoe.kernels.packed.hopper.ring import RANKS, advance, columns, read_tile


@gluon.jit
def _gather(matrix, rows, col, WIDTH: gl.constexpr, block):
    """Zeros for rows of -1, and past the last column."""
    cols = col + gl.arange(0, 64, gl.SliceLayout(0, WIDE))
    pointers = matrix + at(gl.maximum(rows, 0), WIDTH)[:, None] + cols[None, :]
    copy_async(block, pointers, (rows >= 0)[:, None] & (cols < WIDTH)[None, :], cache_modifier=".cg")


@gluon.jit
def _read_scales(weights, group, half_tile, k, FORM: gl.constexpr, HOW: gl.constexpr, ACT: gl.constexpr):
    """A warpgroup's for the stage at k, a line a thread, and whatever else its `factors` need."""
    _, scales, extra = weights
    COUNT: gl.constexpr = 128 // HOW.block
    BY_LINE: gl.constexpr = gl.BlockedLayout([1, COUNT], [32, 1], [4, 1], [1, 0])
    BLOCKS: gl.constexpr = ((FORM.N if FORM.across else FORM.K) + HOW.block - 1) // HOW.block
    lane = gl.arange(0, 128, gl.SliceLayout(1, BY_LINE))
    if FORM.across:
        line, inside, first = at(group, FORM.K) + k + lane, k + lane < FORM.K, half_tile * COUNT
    else:
        cols, inside = columns(lane, half_tile, FORM.N, ACT)
        line, first = at(group, FORM.N) + cols, k // 128 * COUNT
    block = gl.multiple_of(first, COUNT) + gl.arange(0, COUNT, gl.SliceLayout(0, BY_LINE))[None, :]
    place, exists = line[:, None] * BLOCKS + block, inside[:, None] & (block // COUNT * COUNT < BLOCKS)
    if BLOCKS % COUNT != 0:
        exists &= block < BLOCKS
    found = (gl.load(scales + place, exists, other=0),)
    if HOW.zeros:
        found += (gl.load(extra + place, exists, other=0),)
    elif extra is not None and FORM.across:
        found += (gl.load(extra + line, inside, other=0.0)[:, None],)
    return found


@gluon.jit
def _read_stage(weights, group, col_tile, k, FORM: gl.constexpr, HOW: gl.constexpr, ACT: gl.constexpr):
    left = _read_scales(weights, group, 2 * col_tile, k, FORM, HOW, ACT)
    return left, _read_scales(weights, group, 2 * col_tile + 1, k, FORM, HOW, ACT)


@gluon.jit
def _load_lines(matrix, group, half_tile, word, full, block, N: gl.constexpr):
    """A warpgroup's 128 lines. Those past the matrix's end are the next one's, and their results are not stored."""
    if len(matrix.block_shape) == 3:  # paired: half of them the gate's, half the up's
        load_async(matrix, [2 * group, half_tile * 64, word], full, block.reshape(matrix.block_shape))
    else:
        load_async(matrix, [group * N + half_tile * 128, word], full, block)


@gluon.jit
def load(a, order, weights, low, factor, table, total, ring, FORM: gl.constexpr, HOW: gl.constexpr, ACT: gl.constexpr):
    row_blocks, word_blocks, scale_blocks, fulls, empties = ring
    WORDS: gl.constexpr = 128 // HOW.planes
    stage, phase, row_tiles = 0, 1, gl.load(total)  # a new barrier counts as past phase 1, so the first round is free
    lane = gl.arange(0, FORM.rows, gl.SliceLayout(1, WIDE))
    tiles = row_tiles * gl.cdiv(FORM.N, 256)
    if gl.program_id(0) < tiles:
        upcoming = read_tile(table, gl.program_id(0), row_tiles, FORM)
        for tile in range(gl.program_id(0), tiles, FORM.programs):
            group, start, count, col_tile = upcoming
            upcoming = read_tile(table, tile + FORM.programs, row_tiles, FORM)
            scales = _read_stage(weights, group, col_tile, 0, FORM, HOW, ACT)
            own = gl.where(lane < count, lane, -1)
            if order is None:
                matrix, rows = a + at(start, FORM.K), own
            else:
                slots = gl.load(order + start.to(gl.int64) + lane, lane < count, other=0)
                matrix, rows = a, gl.where(lane < count, slots // FORM.top_k, -1)

            for k in range(0, FORM.K, 128):
                mbarrier.wait(empties.index(stage), phase)
                for half in gl.static_range(2):
                    raw = scales[half]
                    ready = factors(raw[0], raw[1] if len(raw) > 1 else None, HOW, row_blocks.dtype)
                    for nth in gl.static_range(len(ready)):
                        scale_blocks.index((2 * stage + half) * len(ready) + nth).store(ready[nth])
                barrier()  # the arrival below publishes every warp's scales, and none may fall a whole round behind
                full = fulls.index(stage)
                mbarrier.expect(full, 2 * 128 * WORDS * 2)
                scales = _read_stage(weights, group, col_tile, k + 128, FORM, HOW, ACT)
                for half in gl.static_range(2):
                    block, half_tile = word_blocks.index(2 * stage + half), 2 * col_tile + half
                    if FORM.across:
                        load_async(weights[0], [group * FORM.K + k, half_tile * WORDS], full, block)
                    else:
                        _load_lines(weights[0], group, half_tile, k // HOW.planes, full, block, FORM.N)
                for part in gl.static_range(2):
                    _gather(matrix, rows, k + 64 * part, FORM.K, row_blocks.index(2 * stage + part))
                async_copy.mbarrier_arrive(full, increment_count=False)
                stage, phase = advance(stage, phase, FORM)

            if low is not None:
                for r in range(0, FORM.rank, RANKS):
                    mbarrier.wait(empties.index(stage), phase)
                    barrier()
                    full = fulls.index(stage)
                    mbarrier.expect(full, 2 * 128 * WORDS * 2)
                    for half in gl.static_range(2):
                        block = word_blocks.index(2 * stage + half)
                        _load_lines(factor, group, 2 * col_tile + half, r, full, block, FORM.N)
                    _gather(low + at(start, FORM.rank), own, r, FORM.rank, row_blocks.index(2 * stage))
                    async_copy.mbarrier_arrive(full, increment_count=False)
                    stage, phase = advance(stage, phase, FORM)
