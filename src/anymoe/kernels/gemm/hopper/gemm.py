"""The kernel, its multiplying warps and its launchers."""

from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from anymoe.activation import IDENTITY, Epilogue
from anymoe.kernels.addressing import at, cdiv, strided
from anymoe.kernels.device import current_target
from anymoe.kernels.gemm.hopper.loading import load
from anymoe.kernels.gemm.hopper.ring import BLOCKS, FAR, LEAST_STEPS, Form, new_ring, release
from anymoe.kernels.gemm.hopper.storing import store_quarter, to_words
from anymoe.kernels.gemm.hopper.tiles import (
    COL_TILE,
    END,
    GROUP,
    ROWS_LEFT,
    STEPS,
    fixed_turns,
    following,
    has_tile,
    told,
    turns_for,
)
from anymoe.kernels.launch import launch
from anymoe.operands import Gathered, LowRank, Operand, Rows

_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
_SHARED = {(size, rank): gl.NVMMASharedLayout(128, 8 * size, rank=rank) for size in (1, 2) for rank in (2, 3, 4)}


@gluon.jit
def start_step(ring, stage, phase, total, adds, HALF: gl.constexpr, FORM: gl.constexpr):
    a_blocks, b_blocks = ring[0], ring[1]
    mbarrier.wait(ring[2].index(stage), phase)
    if FORM.gathers != "":  # threads wrote it, and the tensor cores will read it
        hopper.fence_async_shared()
    a, b = a_blocks.index(2 * stage + HALF), b_blocks.index(stage)
    a, b = a.permute((1, 0)) if FORM.reduces else a, b.permute((1, 0)) if FORM.k_contiguous else b
    return hopper.warpgroup_mma(a, b, total, use_acc=adds, is_async=True)


@gluon.jit
def _add_bias(total, bias, group, col_tile, N, ACT: gl.constexpr):
    lane = gl.arange(0, 256, gl.SliceLayout(0, _SUMS))
    if ACT.paired:
        cols, inside = col_tile * 128 + lane % 128 + lane // 128 * (N // 2), lane % 128 < N // 2 - col_tile * 128
    else:
        cols, inside = col_tile * 256 + lane, lane < N - col_tile * 256
    return total + gl.load(bias[0] + at(group, bias[1]) + at(cols, bias[2]), inside).to(gl.float32)[None, :]


@gluon.jit
def _multiply(results, bias, sizes, ring, buffers, HALF: gl.constexpr, FORM: gl.constexpr, ACT: gl.constexpr):
    """One warpgroup's half of every tile. While it waits for its own step, the other keeps the tensor cores busy."""
    stage, phase, turn, notice = 0, 0, 0, 0
    total = gl.zeros((64, 256), gl.float32, _SUMS)
    words, outer, row, col_tile = to_words(total, buffers.dtype), 0, FAR + 0, 0  # no tile yet: a row that none has
    while has_tile(ring, notice, stage, phase):
        corner = (outer, row) if FORM.reduces else (FAR, outer, row)
        for step in gl.static_range(LEAST_STEPS):
            running = start_step(ring, stage, phase, total, step > 0, HALF, FORM)
            turn = store_quarter(words, results, corner, col_tile, buffers, turn, step, ACT)
            total = hopper.warpgroup_mma_wait(0, deps=(running,))
            stage, phase = release(ring, stage, phase)

        steps, left = told(ring, notice, STEPS), told(ring, notice, ROWS_LEFT) - 64 * HALF
        col_tile, outer = told(ring, notice, COL_TILE), told(ring, notice, GROUP if FORM.reduces else END)
        row = (sizes[2] if FORM.reduces else FAR) - left
        for _ in range(LEAST_STEPS, steps):  # also with no rows left, or its program would get out of step
            total = hopper.warpgroup_mma_wait(0, deps=(start_step(ring, stage, phase, total, True, HALF, FORM),))
            stage, phase = release(ring, stage, phase)

        if bias is not None:
            total = _add_bias(total, bias, told(ring, notice, GROUP), col_tile, sizes[3], ACT)
        words = to_words(total, buffers.dtype)
        notice = following(notice)

    corner = (outer, row) if FORM.reduces else (FAR, outer, row)
    for step in gl.static_range(LEAST_STEPS):
        turn = store_quarter(words, results, corner, col_tile, buffers, turn, step, ACT)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["counter", "draws", "offsets", "groups"])
def hopper_gemm_kernel(
    a,
    b,
    low,
    factor,
    order,
    bias,
    left,
    right,
    activated,
    counter,
    draws,
    offsets,
    groups,
    M,
    N,
    K,
    FORM: gl.constexpr,
    ACT: gl.constexpr,
):
    """`ragged_rows_kernel` or `ragged_reduction_kernel` for 16-bit operands, with one program a processor."""
    DTYPE: gl.constexpr = activated.dtype if left is None else left.dtype
    ring = new_ring(DTYPE, FORM)
    upper = gl.allocate_shared_memory(DTYPE, [2, 64, 64], BLOCKS)
    lower = gl.allocate_shared_memory(DTYPE, [2, 64, 64], BLOCKS)
    sizes, results = (offsets, groups, M, N, K), (left, right, activated)
    gl.warp_specialize(
        [
            (_multiply, (results, bias, sizes, ring, upper, 0, FORM, ACT)),
            (_multiply, (results, bias, sizes, ring, lower, 1, FORM, ACT)),
            (load, (a, b, low, factor, order, (counter, draws), sizes, ring, FORM)),
        ],
        [4, 4],
        [232, 40] if FORM.gathers == "" else [224, 56],  # registers; the first warpgroup gets the rest of 3 x 168
    )


def whole(tensor: torch.Tensor, block: list[int]) -> TensorDescriptor:
    layout = _SHARED[tensor.itemsize, len(block)]
    return TensorDescriptor(tensor, list(tensor.shape), list(tensor.stride()), block, layout)


def in_groups(matrix: Operand | None, cols: int = 64) -> Any:
    """As `create_ragged_descriptor` lays it out: two outer axes whose strides together step back by `FAR` rows."""
    if not isinstance(matrix, torch.Tensor):
        return (matrix.tokens, matrix.tokens.stride(0)) if isinstance(matrix, Gathered) else None
    stride, shape = matrix.stride(0), [0x7FFF0000, 0x7FFF0000, FAR.value, matrix.shape[1]]
    layout = _SHARED[matrix.itemsize, 4]
    return TensorDescriptor(matrix, shape, [2**34 - stride, stride, stride, 1], [1, 1, 64, cols], layout)


def form_of(a: Operand, b: Operand, reduces: bool, k_contiguous: bool) -> tuple[Form, torch.Tensor | None]:
    programs = current_target().processors
    for name, operand in (("a", a), ("b", b)):
        if isinstance(operand, Gathered):
            return Form(reduces, k_contiguous, name, operand.inverse.shape[1], programs), operand.order
    return Form(reduces, k_contiguous, "", 1, programs), None


def _launch(form: Form, epilogue: Epilogue, *arguments: Any) -> None:
    launch(hopper_gemm_kernel, (form.programs,), *arguments, form, epilogue, maxnreg=168)


def rows_on_hopper(
    a: Operand,
    view: torch.Tensor,
    term: LowRank | None,
    k_contiguous: bool,
    offsets: torch.Tensor,
    bias: torch.Tensor | None,
    results: tuple[torch.Tensor | None, ...],
    epilogue: Epilogue,
    N: int,
) -> None:
    """`view` is the weights with their contiguous dimension last: [G,K,N], [G,N,K] or, if paired, [G,2,N/2,K].

    The term's factor comes likewise.
    """
    block = [1, 2, 128, 64] if epilogue.paired else [1, 256, 64] if k_contiguous else [1, 64, 256]
    form, order = form_of(a, view, False, k_contiguous)
    bias = None if bias is None else bias.contiguous()  # no registers are left for an address a column
    further = (in_groups(term.rows), whole(term.factor, block)) if term else (None, None)
    form = form._replace(further=cdiv(term.rows.shape[1], 64) if term else 0)
    operands = in_groups(a), whole(view, block), *further, order, strided(bias)
    sizes = *fixed_turns(offsets), offsets, view.shape[0], None, N, a.shape[1]
    _launch(form, epilogue, *operands, *map(in_groups, results), *sizes)


def reduction_on_hopper(a: Rows, b: Rows, c: torch.Tensor, offsets: torch.Tensor) -> None:
    """At most one operand is gathered."""
    form, order = form_of(a, b, True, False)
    operands = in_groups(a), in_groups(b, 256), None, None, order, None
    sizes = *turns_for(offsets, a.shape[0] * a.shape[1] * b.shape[1]), offsets, *c.shape, None
    _launch(form, IDENTITY, *operands, whole(c, [1, 64, 64]), None, None, *sizes)
