"""The warps that decode and multiply. While one warpgroup decodes, the other keeps the tensor cores busy."""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from anymoe.kernels.addressing import at, halves
from anymoe.kernels.gemm.hopper.ring import barrier
from anymoe.kernels.packed.dequantize import dequantize
from anymoe.kernels.packed.hopper.ring import RANKS, advance, columns, read_tile
from anymoe.kernels.packed.hopper.storing import store
from anymoe.kernels.packed.order import dealt, shuffled, undealt


@triton.constexpr_function
def _held(planes: int, across: bool, deals: int) -> gl.DistributedLinearLayout:
    """Who reads which of a stage's words, so that each thread decodes just its own part of the left operand.

    It follows the operand's layout, given as the (line, term) of each bit of a register's, lane's and warp's number,
    back through `dealt` and `shuffled`. One plane stands for a factor's 16-bit floats.
    """

    def source(line: int, term: int) -> list[int]:
        if deals > 1:
            word = line % (256 // deals) // 16 * 8 + line % 8
            line = word * deals + line // (256 // deals) * 2 + line // 8 % 2
        if across:
            return [term, line // planes]
        if planes == 1:
            return [line, term]
        return [line, (term // 64 * 64 + term // 2 % 4 * 16) // planes + term % 64 // (8 * planes) * 2 + term % 2]

    registers = [(0, 1), (8, 0), (0, 8), (0, 16), *[(0, 32), (0, 64)] * (planes > 1), (64, 0)]
    bits = registers, [(0, 2), (0, 4), (1, 0), (2, 0), (4, 0)], [(16, 0), (32, 0)]
    shape = [128, 128 // planes if planes > 1 else RANKS.value]
    return gl.DistributedLinearLayout(*[[source(*b) for b in some if any(source(*b))] for some in bits], [], shape)


@gluon.jit
def _decode(
    word_blocks, scale_blocks, slot, DTYPE: gl.constexpr, DEALS: gl.constexpr, FORM: gl.constexpr, HOW: gl.constexpr
):
    """A stage's weights, as four left operands of 32 terms."""
    FACTORS: gl.constexpr = 1 + HOW.splits + HOW.zeros
    words = word_blocks.index(slot).load(_held(HOW.planes, FORM.across, DEALS))
    words, scales = words.reshape(128, 128 // HOW.block, HOW.block // HOW.planes), ()
    for nth in gl.static_range(FACTORS):
        scales += (scale_blocks.index(slot * FACTORS + nth).load(gl.SliceLayout(2, words.type.layout)),)
    weights = dequantize(words, scales, HOW, DTYPE)
    weights = weights.permute(1, 0) if FORM.across else shuffled(weights, HOW.planes)
    early, late = halves(weights if DEALS == 1 else dealt(weights, DEALS))
    return halves(early) + halves(late)


@gluon.jit
def _start(left, rows, total, SUMS: gl.constexpr):
    left = gl.convert_layout(left, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
    return hopper.warpgroup_mma(left, rows.permute((1, 0)), total, is_async=True)


@gluon.jit
def _finish(running, empties, stage, phase, FORM: gl.constexpr):
    """No product outlives its stage, since the next one's weights take the registers that it reads."""
    total = hopper.warpgroup_mma_wait(0, deps=(running,))
    barrier()
    mbarrier.arrive(empties.index(stage))
    stage, phase = advance(stage, phase, FORM)
    return total, stage, phase


@gluon.jit
def _tile(
    extra, bias, pre, c, entry, ring, stage, phase,
    ROWS: gl.constexpr, HALF: gl.constexpr, FORM: gl.constexpr, HOW: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    row_blocks, word_blocks, scale_blocks, fulls, empties = ring
    group, start, count, col_tile = entry
    DTYPE: gl.constexpr = row_blocks.dtype
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    DEALS: gl.constexpr = HOW.planes if FORM.across else 2 if ACT.interleaved else 1
    total = gl.zeros((128, ROWS), gl.float32, SUMS)
    line = gl.arange(0, 128, gl.SliceLayout(1, SUMS))
    if DEALS == 2:
        line = line // 16 * 16 + line % 8 * 2 + line // 8 % 2
    cols, inside = columns(line, 2 * col_tile + HALF, FORM.N, ACT)
    if HOW.format == "nvfp4" and not FORM.across:
        global_scales = gl.load(extra + at(group, FORM.N) + cols, inside, other=0.0)

    for _ in range(0, FORM.K, 128):
        mbarrier.wait(fulls.index(stage), phase)
        hopper.fence_async_shared()  # threads wrote the rows, and the tensor cores will read them
        parts = _decode(word_blocks, scale_blocks, 2 * stage + HALF, DTYPE, DEALS, FORM, HOW)
        for part in gl.static_range(4):  # each is decoded while the one before is multiplied
            rows = row_blocks.index(2 * stage + part // 2).slice(0, ROWS).slice(part % 2 * 32, 32, 1)
            running = _start(parts[part], rows, total, SUMS)
            total = hopper.warpgroup_mma_wait(1, deps=(running,)) if part == 1 or part == 2 else running
        total, stage, phase = _finish(running, empties, stage, phase, FORM)

    if HOW.format == "nvfp4" and not FORM.across:
        total *= (global_scales * HOW.shortfall)[:, None]
    for _ in range(0, FORM.rank, RANKS):
        mbarrier.wait(fulls.index(stage), phase)
        hopper.fence_async_shared()
        factor = word_blocks.index(2 * stage + HALF).slice(0, RANKS, 1)
        factor = factor.load(_held(1, False, DEALS)).to(DTYPE, bitcast=True)
        rows = row_blocks.index(2 * stage).slice(0, ROWS).slice(0, RANKS, 1)
        running = _start(factor if DEALS == 1 else dealt(factor, DEALS), rows, total, SUMS)
        total, stage, phase = _finish(running, empties, stage, phase, FORM)
    if bias is not None:
        total += gl.load(bias[0] + at(group, bias[1]) + at(cols, bias[2]), inside, other=0.0).to(gl.float32)[:, None]

    store(pre, c, start, count, 2 * col_tile + HALF, total if DEALS == 1 else undealt(total, DEALS), FORM, ACT)
    return stage, phase


@gluon.jit
def multiply(
    extra, bias, pre, c, table, total, ring,
    HALF: gl.constexpr, FORM: gl.constexpr, HOW: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    """One warpgroup's half of every tile. A tile of few rows takes narrower instructions, which end sooner."""
    stage, phase, row_tiles = 0, 0, gl.load(total)
    tiles = row_tiles * gl.cdiv(FORM.N, 256)
    if gl.program_id(0) < tiles:
        upcoming = read_tile(table, gl.program_id(0), row_tiles, FORM)
        for tile in range(gl.program_id(0), tiles, FORM.programs):
            entry, upcoming = upcoming, read_tile(table, tile + FORM.programs, row_tiles, FORM)
            if entry[2] > FORM.rows // 2:
                stage, phase = _tile(extra, bias, pre, c, entry, ring, stage, phase, FORM.rows, HALF, FORM, HOW, ACT)
            elif entry[2] > FORM.rows // 4:
                stage, phase = _tile(
                    extra, bias, pre, c, entry, ring, stage, phase, FORM.rows // 2, HALF, FORM, HOW, ACT
                )
            else:
                stage, phase = _tile(
                    extra, bias, pre, c, entry, ring, stage, phase, FORM.rows // 4, HALF, FORM, HOW, ACT
                )
