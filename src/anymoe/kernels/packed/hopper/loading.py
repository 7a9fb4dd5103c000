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
    pointers = matrix + at(rows, WIDTH)[:, None] + cols[None, :]
    copy_async(block, pointers, (rows >= 0)[:, None] & (cols < WIDTH)[None, :], cache_modifier=".cg")


@gluon.jit
def _read_scales(weights, group, half_tile, k, FORM: gl.constexpr, HOW: gl.constexpr, ACT: gl.constexpr):
    """A warpgroup's for the step at k, a line a thread, and whatever else its `factors` need."""
    _, scales, extra = weights
    BY_LINE: gl.constexpr = gl.BlockedLayout([1, FORM.blocks], [32, 1], [4, 1], [1, 0])
    BLOCKS: gl.constexpr = ((FORM.N if FORM.across else FORM.K) + HOW.block - 1) // HOW.block
    lane = gl.arange(0, FORM.lines, gl.SliceLayout(1, BY_LINE))
    if FORM.across:
        line, inside, first = at(group, FORM.K) + k + lane, k + lane < FORM.K, half_tile * (128 // HOW.block)
    else:
        cols, inside = columns(lane, half_tile, FORM.N, ACT)
        line, first = at(group, FORM.N) + cols, k // FORM.depth * FORM.depth // HOW.block
    block = gl.multiple_of(first, FORM.blocks) + gl.arange(0, FORM.blocks, gl.SliceLayout(0, BY_LINE))[None, :]
    place, exists = line[:, None] * BLOCKS + block, inside[:, None] & (block // FORM.blocks * FORM.blocks < BLOCKS)
    if BLOCKS % FORM.blocks != 0:
        exists &= block < BLOCKS
    found = (gl.load(scales + place, exists, other=0),)
    if HOW.zeros:
        found += (gl.load(extra + place, exists, other=0),)
    elif extra is not None and FORM.across:
        found += (gl.load(extra + line, inside, other=0.0)[:, None],)
    return found


@gluon.jit
def _load_lines(matrix, group, half_tile, word, full, block, N: gl.constexpr):
    """A warpgroup's 128 lines. Those past the matrix's end are the next one's, and their results are not stored."""
    if len(matrix.block_shape) == 3:  # paired: half of them the gate's, half the up's
        load_async(matrix, [2 * group, half_tile * 64, word], full, block.reshape(matrix.block_shape))
    else:
        load_async(matrix, [group * N + half_tile * 128, word], full, block)


@gluon.jit
def _load_words(words, group, half_tile, k, full, block, FORM: gl.constexpr, HOW: gl.constexpr):
    if not FORM.across:
        _load_lines(words, group, half_tile, k // HOW.planes, full, block, FORM.N)
    elif HOW.planes == 4:
        load_async(words, [group * FORM.K + k, half_tile * 32], full, block)
    else:
        load_async(words, [group * FORM.K + k, half_tile * 2, 0], full, block.reshape(words.block_shape))


@gluon.jit
def load(a, order, weights, low, factor, table, total, ring, FORM: gl.constexpr, HOW: gl.constexpr, ACT: gl.constexpr):
    row_blocks, word_blocks, scale_blocks, fulls, empties = ring
    PARTS: gl.constexpr = FORM.depth // 64
    stage, phase, row_tiles = 0, 1, gl.load(total)  # a new barrier counts as past phase 1, so the first round is free
    lane = gl.arange(0, FORM.rows, gl.SliceLayout(1, WIDE))
    tiles = row_tiles * gl.cdiv(FORM.N, 256)
    if gl.program_id(0) < tiles:
        upcoming = read_tile(table, gl.program_id(0), row_tiles, FORM)
        for tile in range(gl.program_id(0), tiles, FORM.programs):
            group, start, count, col_tile = upcoming
            upcoming = read_tile(table, tile + FORM.programs, row_tiles, FORM)
            left = _read_scales(weights, group, 2 * col_tile, 0, FORM, HOW, ACT)
            right = _read_scales(weights, group, 2 * col_tile + 1, 0, FORM, HOW, ACT)
            rows = start + gl.minimum(lane, count - 1)
            if order is not None:
                rows = (gl.load(order + rows).to(gl.uint32) // FORM.top_k).to(gl.int32)
            rows = gl.where(lane < count, rows, -1)

            for k in range(0, FORM.K, FORM.depth):
                mbarrier.wait(empties.index(stage), phase)
                for half in gl.static_range(2):
                    raw = right if half else left
                    ready = factors(raw[0], raw[1] if len(raw) > 1 else None, HOW, row_blocks.dtype)
                    for nth in gl.static_range(len(ready)):
                        scale_blocks.index((2 * stage + half) * len(ready) + nth).store(ready[nth])
                barrier()  # the arrival below publishes every warp's scales, and none may fall a whole round behind
                full = fulls.index(stage)
                mbarrier.expect(full, 2 * 128 * 64)
                for half in gl.static_range(2):
                    block = word_blocks.index(2 * stage + half)
                    _load_words(weights[0], group, 2 * col_tile + half, k, full, block, FORM, HOW)
                left = _read_scales(weights, group, 2 * col_tile, k + FORM.depth, FORM, HOW, ACT)
                right = _read_scales(weights, group, 2 * col_tile + 1, k + FORM.depth, FORM, HOW, ACT)
                for part in gl.static_range(PARTS):
                    _gather(a, rows, k + 64 * part, FORM.K, row_blocks.index(PARTS * stage + part))
                async_copy.mbarrier_arrive(full, increment_count=False)
                stage, phase = advance(stage, phase, FORM)

            if low is not None:
                for r in range(0, FORM.rank, RANKS):
                    mbarrier.wait(empties.index(stage), phase)
                    barrier()
                    full = fulls.index(stage)
                    mbarrier.expect(full, 2 * 128 * 64)
                    for half in gl.static_range(2):
                        block = word_blocks.index(2 * stage + half)
                        _load_lines(factor, group, 2 * col_tile + half, r, full, block, FORM.N)
                    _gather(
                        low, gl.where(lane < count, start + lane, -1), r, FORM.rank, row_blocks.index(PARTS * stage)
                    )
                    async_copy.mbarrier_arrive(full, increment_count=False)
                    stage, phase = advance(stage, phase, FORM)
