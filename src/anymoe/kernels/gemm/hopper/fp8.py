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
from anymoe.kernels.gemm.hopper.gemm import in_groups, release, whole
from anymoe.kernels.gemm.hopper.loading import load_async
from anymoe.kernels.gemm.hopper.ring import FAR, STAGES, Form, advance, barrier, first_of_next_group, place
from anymoe.kernels.gemm.hopper.storing import store_quarter, to_words
from anymoe.kernels.launch import launch
from anymoe.operands import Scaled

DEPTH = gl.constexpr(128)
_HEAD = gl.constexpr(2)  # steps that go straight into the totals, while the tile before is stored
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def _read_group(sizes, group, FORM: gl.constexpr):
    """As `read_group`, but the groups of a reduction count chunks of one step."""
    offsets, _, M, N, K = sizes
    start = gl.load(offsets + group)
    count = gl.load(offsets + group + 1) - start
    rows = M if FORM.reduces else count
    steps = count if FORM.reduces else gl.cdiv(K, DEPTH)
    return start, count, rows, gl.cdiv(rows, 128) * gl.cdiv(N, 256), gl.maximum(steps, _HEAD)


@gluon.jit
def _load(a, b, sizes, ring, FORM: gl.constexpr):
    a_blocks, b_blocks, fulls, empties = ring
    stage, phase, first = 0, 1, gl.program_id(0)
    for group in range(sizes[1]):
        start, count, rows, tiles, steps = _read_group(sizes, group, FORM)
        for later in range(0, tiles - first, FORM.programs):
            row, col_tile = place(first + later, rows, sizes)
            for step in range(steps):
                mbarrier.wait(empties.index(stage), phase)
                barrier()  # no warp may fall a whole round behind
                full = fulls.index(stage)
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
                    load_async(a, in_a, full, a_blocks.index(2 * stage + half).reshape(a.block_shape))
                    load_async(b, in_b, full, b_blocks.index(2 * stage + half).reshape(b.block_shape))
                stage, phase = advance(stage, phase)
        first = first_of_next_group(first, tiles, FORM)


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
    stage, phase, turn, first, N = 0, 0, 0, gl.program_id(0), sizes[3]
    a_scales, b_scales = scales
    zeros = gl.zeros((64, 128), gl.float32, _SUMS)
    nothing = to_words(zeros, buffers.dtype)
    words, outer, row, col_tile = _side_by_side(nothing, nothing), 0, FAR + 0, 0  # no tile yet: a row that none has
    for group in range(sizes[1]):
        start, count, rows, tiles, steps = _read_group(sizes, group, FORM)
        for later in range(0, tiles - first, FORM.programs):
            corner = (outer, row) if FORM.reduces else (FAR, outer, row)
            left, right = zeros, zeros
            for step in gl.static_range(_HEAD):
                mbarrier.wait(ring[2].index(stage), phase)
                running = _start(ring, stage, left, step > 0, HALF, 0), _start(ring, stage, right, step > 0, HALF, 1)
                for nth in gl.static_range(4 // _HEAD * step, 4 // _HEAD * (step + 1)):
                    turn = store_quarter(words, results, corner, col_tile, buffers, turn, nth, ACT)
                left, right = hopper.warpgroup_mma_wait(0, deps=running)
                stage, phase = release(ring, stage, phase)

            row, col_tile = place(first + later, rows, sizes)
            row += 64 * HALF
            lane = gl.arange(0, 64, gl.SliceLayout(1, _SUMS))
            first_scale = at(group, rows) + row if FORM.reduces else start.to(gl.int64) + row
            by_row = gl.load(a_scales + first_scale + lane, lane < rows - row, other=0.0)
            by_left = _by_column(b_scales, group, col_tile, N, 0, ACT)
            by_right = _by_column(b_scales, group, col_tile, N, 1, ACT)

            part = zeros
            busy = gl.where(row < rows, steps, _HEAD)  # a group's last tile may have no rows for this half
            for _ in range(_HEAD, busy):
                mbarrier.wait(ring[2].index(stage), phase)
                part = _step_alone(ring, stage, part, count < 0, HALF, 0)
                left = _add(left, part)
                part = _step_alone(ring, stage, part, count < 0, HALF, 1)
                stage, phase = release(ring, stage, phase)
                right = _add(right, part)
            for _ in range(busy, steps):
                mbarrier.wait(ring[2].index(stage), phase)
                stage, phase = release(ring, stage, phase)

            words = _side_by_side(
                _finish(left, by_row, by_left, bias, group, col_tile, N, 0, ACT, buffers.dtype),
                _finish(right, by_row, by_right, bias, group, col_tile, N, 1, ACT, buffers.dtype),
            )
            outer, row = (group, row) if FORM.reduces else (start + count, FAR - count + row)
        first = first_of_next_group(first, tiles, FORM)

    corner = (outer, row) if FORM.reduces else (FAR, outer, row)
    for nth in gl.static_range(4):
        turn = store_quarter(words, results, corner, col_tile, buffers, turn, nth, ACT)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["offsets", "groups"])
def hopper_fp8_kernel(
    a, b, a_scales, b_scales, bias, left, right, activated, offsets, groups, M, N, K,
    FORM: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    """`hopper_gemm_kernel` for FP8 operands with scales, both contiguous along the sum, and 16-bit results."""
    DTYPE: gl.constexpr = activated.dtype if left is None else left.dtype
    a_blocks = gl.allocate_shared_memory(a.dtype, [2 * STAGES, 64, DEPTH], gl.NVMMASharedLayout(128, 8))
    b_blocks = gl.allocate_shared_memory(b.dtype, [2 * STAGES, 128, DEPTH], gl.NVMMASharedLayout(128, 8))
    upper = gl.allocate_shared_memory(DTYPE, [2, 64, 64], gl.NVMMASharedLayout(128, 16))
    lower = gl.allocate_shared_memory(DTYPE, [2, 64, 64], gl.NVMMASharedLayout(128, 16))
    fulls = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empties = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(fulls.index(stage), 1)
        mbarrier.init(empties.index(stage), 2)
    hopper.fence_async_shared()

    ring, sizes, results = (a_blocks, b_blocks, fulls, empties), (offsets, groups, M, N, K), (left, right, activated)
    gl.warp_specialize(
        [
            (_multiply, (results, (a_scales, b_scales), bias, sizes, ring, upper, 0, FORM, ACT)),
            (_multiply, (results, (a_scales, b_scales), bias, sizes, ring, lower, 1, FORM, ACT)),
            (_load, (a, b, sizes, ring, FORM)),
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
    _launch(False, epilogue, *operands, *factors, *map(in_groups, results), offsets, G, None, N, a.shape[1])


def fp8_reduction_on_hopper(a: Scaled, b: Scaled, c: torch.Tensor, offsets: torch.Tensor) -> None:
    """The operands are from `quantize_chunks`."""
    operands = whole(a.values, [1, 64, DEPTH.value]), whole(b.values, [1, 128, DEPTH.value])
    factors = a.scales, strided(b.scales), None
    _launch(True, IDENTITY, *operands, *factors, whole(c, [1, 64, 64]), None, None, offsets, *c.shape, None)
