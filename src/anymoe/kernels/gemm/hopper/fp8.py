"""The same kernel for FP8, whose running sum the tensor cores keep to only 14 bits.

So they sum one step at a time, and the threads add the steps in fp32. A second accumulator of the tile's size would not
fit the registers. One of half that size takes the place of the tile before, once it is stored, and serves both sides.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from anymoe.activation import IDENTITY, Epilogue
from anymoe.kernels.addressing import at, strided
from anymoe.kernels.device import current_target
from anymoe.kernels.gemm.hopper.gemm import in_groups, whole
from anymoe.kernels.gemm.hopper.loading import load_async
from anymoe.kernels.gemm.hopper.ring import BLOCKS, FAR, Form, advance, claim, pass_over, release, ring_of
from anymoe.kernels.gemm.hopper.storing import store_quarter, to_words
from anymoe.kernels.gemm.hopper.tiles import (
    COL_TILE,
    END,
    GROUP,
    ROWS_LEFT,
    STEPS,
    announce,
    following,
    has_tile,
    next_tile,
    place,
    read_group,
    told,
    turns_for,
)
from anymoe.kernels.launch import launch
from anymoe.operands import Scaled

DEPTH = gl.constexpr(128)
_HEAD = gl.constexpr(2)  # steps that go straight into the totals, while the tile before is stored
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def _load(a, b, turns, sizes, ring, FORM: gl.constexpr):
    """The groups of a reduction count chunks of one step."""
    stage, phase, notice, tile, before = 0, 1, 0, gl.program_id(0), 0
    for group in range(sizes[1]):
        start, count, rows, tiles = read_group(sizes, group, FORM)
        steps = gl.maximum(count if FORM.reduces else gl.cdiv(sizes[4], DEPTH), _HEAD)
        while tile - before < tiles:
            row, col_tile = place(tile - before, rows, sizes[3])
            notice = announce(ring, notice, (steps, rows - row, col_tile, group, start + count))
            for step in range(steps):
                full = claim(ring, stage, phase)
                mbarrier.expect(full, DEPTH * (128 + 256))
                for half in gl.static_range(2):
                    own, col = row + 64 * half, col_tile * 256 + 128 * half
                    if FORM.reduces:
                        chunk = gl.where(step < count, start + step, FAR)
                        in_a, in_b = [chunk, own, 0], [chunk, col, 0]
                    else:
                        in_a = [FAR, start + count, FAR - count + own, step * DEPTH]
                        if len(b.block_shape) == 4:  # paired
                            in_b = [group, half, col_tile * 128, step * DEPTH]
                        else:
                            in_b = [group, col, step * DEPTH]
                    load_async(a, in_a, full, ring[0].index(2 * stage + half).reshape(a.block_shape))
                    load_async(b, in_b, full, ring[1].index(2 * stage + half).reshape(b.block_shape))
                stage, phase = advance(ring, stage, phase)
            tile = next_tile(tile, turns, FORM)
        before += tiles
    announce(ring, notice, (0,))
    mbarrier.arrive(claim(ring, stage, phase))


@gluon.jit
def _start(ring, stage, total, adds, HALF: gl.constexpr, SIDE: gl.constexpr):
    a, b = ring[0].index(2 * stage + HALF), ring[1].index(2 * stage + SIDE).permute((1, 0))
    return hopper.warpgroup_mma(a, b, total, use_acc=adds, is_async=True)


@gluon.jit
def _step_alone(ring, stage, part, never, HALF: gl.constexpr, SIDE: gl.constexpr):
    """Over `part`. If ptxas knew that its old value is `never` added, it would take new registers and spill."""
    return hopper.warpgroup_mma_wait(0, deps=(_start(ring, stage, part, never, HALF, SIDE),))


@gluon.jit
def _add(total, part):
    """Not marked as pure, or Triton 3.8 would put it off until after the next product, and keep a copy of `part`."""
    return gl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [total, part], gl.float32, is_pure=False, pack=1)


@gluon.jit
def _by_column(values, group, col_tile, N, SIDE: gl.constexpr, ACT: gl.constexpr):
    """One side's share of [G,N] values, one a thread: few enough to load before the sum and hold through it."""
    lane = gl.arange(0, 128, _ONE_EACH)
    if ACT.paired:
        cols, inside = col_tile * 128 + SIDE * (N // 2) + lane, lane < N // 2 - col_tile * 128
    else:
        cols, inside = col_tile * 256 + SIDE * 128 + lane, lane < N - col_tile * 256 - SIDE * 128
    return gl.load(values[0] + at(group, values[1]) + at(cols, values[2]), inside, other=0.0)


@gluon.jit
def _along_rows(values):
    return gl.convert_layout(values.to(gl.float32), gl.SliceLayout(0, _SUMS))[None, :]


@gluon.jit
def _finish(
    total, by_row, by_col, bias, group, col_tile, N, SIDE: gl.constexpr, ACT: gl.constexpr, DTYPE: gl.constexpr
):
    total = total * by_row[:, None] * _along_rows(by_col)
    if bias is not None:
        total += _along_rows(_by_column(bias, group, col_tile, N, SIDE, ACT))
    return to_words(total, DTYPE)


@gluon.jit
def _side_by_side(left, right):
    return gl.join(left, right).permute(0, 2, 1).reshape(64, 128)


@gluon.jit
def _multiply(results, scales, bias, sizes, ring, buffers, HALF: gl.constexpr, FORM: gl.constexpr, ACT: gl.constexpr):
    """One warpgroup's rows of every tile. While it adds a step, the other keeps the tensor cores busy."""
    stage, phase, turn, notice, N = 0, 0, 0, 0, sizes[3]
    a_scales, b_scales = scales
    zeros = gl.zeros((64, 128), gl.float32, _SUMS)
    nothing = to_words(zeros, buffers.dtype)
    words, outer, row, col_tile = _side_by_side(nothing, nothing), 0, FAR + 0, 0  # no tile yet: a row that none has
    while has_tile(ring, notice, stage, phase):
        corner = (outer, row) if FORM.reduces else (FAR, outer, row)
        left, right = zeros, zeros
        for step in gl.static_range(_HEAD):
            mbarrier.wait(ring[2].index(stage), phase)
            running = _start(ring, stage, left, step > 0, HALF, 0), _start(ring, stage, right, step > 0, HALF, 1)
            for nth in gl.static_range(4 // _HEAD * step, 4 // _HEAD * (step + 1)):
                turn = store_quarter(words, results, corner, col_tile, buffers, turn, nth, ACT)
            left, right = hopper.warpgroup_mma_wait(0, deps=running)
            stage, phase = release(ring, stage, phase)

        steps, rows = told(ring, notice, STEPS), told(ring, notice, ROWS_LEFT) - 64 * HALF
        col_tile, group = told(ring, notice, COL_TILE), told(ring, notice, GROUP)
        outer, row = (group, sizes[2] - rows) if FORM.reduces else (told(ring, notice, END), FAR - rows)
        lane = gl.arange(0, 64, gl.SliceLayout(1, _SUMS))
        first_scale = at(group, sizes[2]) + row if FORM.reduces else outer.to(gl.int64) - rows
        by_row = gl.load(a_scales + first_scale + lane, lane < rows, other=0.0)
        by_left = _by_column(b_scales, group, col_tile, N, 0, ACT)
        by_right = _by_column(b_scales, group, col_tile, N, 1, ACT)

        part, busy = zeros, gl.where(rows > 0, steps, _HEAD)
        for _ in range(_HEAD, busy):
            mbarrier.wait(ring[2].index(stage), phase)
            part = _step_alone(ring, stage, part, sizes[1] < 0, HALF, 0)
            left = _add(left, part)
            part = _step_alone(ring, stage, part, sizes[1] < 0, HALF, 1)
            stage, phase = release(ring, stage, phase)
            right = _add(right, part)
        stage, phase = pass_over(ring, stage, phase, steps - busy)

        words = _side_by_side(
            _finish(left, by_row, by_left, bias, group, col_tile, N, 0, ACT, buffers.dtype),
            _finish(right, by_row, by_right, bias, group, col_tile, N, 1, ACT, buffers.dtype),
        )
        notice = following(notice)

    corner = (outer, row) if FORM.reduces else (FAR, outer, row)
    for nth in gl.static_range(4):
        turn = store_quarter(words, results, corner, col_tile, buffers, turn, nth, ACT)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["counter", "draws", "offsets", "groups"])
def hopper_fp8_kernel(
    a, b, a_scales, b_scales, bias, left, right, activated, counter, draws, offsets, groups, M, N, K,
    FORM: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    """`hopper_gemm_kernel` for FP8 operands with scales, both contiguous along the sum, and 16-bit results."""
    DTYPE: gl.constexpr = activated.dtype if left is None else left.dtype
    a_blocks = gl.allocate_shared_memory(a.dtype, [2 * FORM.stages, 64, DEPTH], gl.NVMMASharedLayout(128, 8))
    b_blocks = gl.allocate_shared_memory(b.dtype, [2 * FORM.stages, 128, DEPTH], gl.NVMMASharedLayout(128, 8))
    upper = gl.allocate_shared_memory(DTYPE, [2, 64, 64], BLOCKS)
    lower = gl.allocate_shared_memory(DTYPE, [2, 64, 64], BLOCKS)
    ring, sizes, results = ring_of(a_blocks, b_blocks, FORM), (offsets, groups, M, N, K), (left, right, activated)
    gl.warp_specialize(
        [
            (_multiply, (results, (a_scales, b_scales), bias, sizes, ring, upper, 0, FORM, ACT)),
            (_multiply, (results, (a_scales, b_scales), bias, sizes, ring, lower, 1, FORM, ACT)),
            (_load, (a, b, (counter, draws), sizes, ring, FORM)),
        ],
        [4, 4],
        [232, 40],
    )


def _launch(reduces: bool, epilogue: Epilogue, *arguments: object) -> None:
    form = Form(reduces, True, "", 1, current_target().processors)
    launch(hopper_fp8_kernel, (form.programs,), *arguments, form, epilogue, maxnreg=168)


def fp8_rows_on_hopper(
    a: Scaled,
    view: torch.Tensor,
    b_scales: torch.Tensor,
    offsets: torch.Tensor,
    bias: torch.Tensor | None,
    results: tuple[torch.Tensor | None, ...],
    epilogue: Epilogue,
) -> None:
    """`view` is the weights as [G,N,K] or, if paired, [G,2,N/2,K]."""
    operands = in_groups(a.values, DEPTH.value), whole(view, [1] * (view.ndim - 2) + [128, DEPTH.value])
    factors, (G, N) = (a.scales.contiguous(), strided(b_scales), strided(bias)), b_scales.shape
    sizes = *turns_for(offsets, a.shape[0] * a.shape[1] * N), offsets, G, None, N, a.shape[1]
    _launch(False, epilogue, *operands, *factors, *map(in_groups, results), *sizes)


def fp8_reduction_on_hopper(a: Scaled, b: Scaled, c: torch.Tensor, offsets: torch.Tensor) -> None:
    """The operands are from `quantize_chunks`."""
    operands = whole(a.values, [1, 64, DEPTH.value]), whole(b.values, [1, 128, DEPTH.value])
    factors = a.scales, strided(b.scales), None
    sizes = *turns_for(offsets, a.values.numel() * c.shape[2]), offsets, *c.shape, None
    _launch(True, IDENTITY, *operands, *factors, whole(c, [1, 64, 64]), None, None, *sizes)
