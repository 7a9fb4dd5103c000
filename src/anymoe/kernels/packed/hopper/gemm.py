"""The kernel and its launcher."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from anymoe.activation import Epilogue
from anymoe.formats.codes import Codes
from anymoe.kernels.addressing import strided
from anymoe.kernels.device import current_target
from anymoe.kernels.launch import launch
from anymoe.kernels.packed.dequantize import Decoder
from anymoe.kernels.packed.hopper.loading import load
from anymoe.kernels.packed.hopper.multiplying import multiply
from anymoe.kernels.packed.hopper.ring import Form
from anymoe.kernels.routing.schedule import Schedule
from anymoe.operands import LowRank, Rows, source

_WORDS = {rank: gl.NVMMASharedLayout(64, 16, rank=rank) for rank in (2, 3)}
_WORD_BLOCKS, _ROW_BLOCKS = gl.constexpr(_WORDS[2]), gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))


@gluon.jit(do_not_specialize_on_alignment=["table", "total"])
def hopper_packed_kernel(
    a, order, words, scales, extra, low, factor, bias, pre, c, table, total,
    FORM: gl.constexpr, HOW: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    """`packed_rows_kernel` for 16-bit rows, with one program a processor."""
    FACTORS: gl.constexpr = 1 + HOW.splits + HOW.zeros
    SCALES: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0, 1] if FORM.across else [1, 0])
    KIND: gl.constexpr = gl.float32 if HOW.pairs == "" else gl.int16
    rows = gl.allocate_shared_memory(a.dtype.element_ty, [FORM.stages * FORM.depth // 64, FORM.rows, 64], _ROW_BLOCKS)
    word_blocks = gl.allocate_shared_memory(gl.int16, [2 * FORM.stages, 128, 32], _WORD_BLOCKS)
    scale_blocks = gl.allocate_shared_memory(KIND, [2 * FORM.stages * FACTORS, FORM.lines, FORM.blocks], SCALES)
    fulls = gl.allocate_shared_memory(gl.int64, [FORM.stages, 1], mbarrier.MBarrierLayout())
    empties = gl.allocate_shared_memory(gl.int64, [FORM.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(FORM.stages):
        mbarrier.init(fulls.index(stage), 129)  # every thread that gathers arrives too
        mbarrier.init(empties.index(stage), 2)
    hopper.fence_async_shared()

    ring = rows, word_blocks, scale_blocks, fulls, empties
    gl.warp_specialize(
        [
            (multiply, (extra, bias, pre, c, table, total, ring, 0, FORM, HOW, ACT)),
            (multiply, (extra, bias, pre, c, table, total, ring, 1, FORM, HOW, ACT)),
            (load, (a, order, (words, scales, extra), low, factor, table, total, ring, FORM, HOW, ACT)),
        ],
        [4, 4],
        [216, 72],  # registers; the first warpgroup gets the rest of 3 x 168
    )


def _describe(words: torch.Tensor, block: list[int]) -> TensorDescriptor:
    return TensorDescriptor(words, list(words.shape), list(words.stride()), block, _WORDS[len(block)])


def _lines(stack: torch.Tensor, paired: bool) -> TensorDescriptor:
    """Of a contiguous [G,N,n], as int16."""
    (G, N, _), words = stack.shape, stack.view(torch.int16).flatten(0, 1)
    return _describe(words.unflatten(0, (2 * G, N // 2)), [2, 64, 32]) if paired else _describe(words, [128, 32])


def packed_on_hopper(
    a: Rows,
    b: Codes,
    how: Decoder,
    tiles: Schedule,
    term: LowRank | None,
    bias: torch.Tensor | None,
    pre: torch.Tensor | None,
    c: torch.Tensor,
    epilogue: Epilogue,
    shuffles: int,
) -> None:
    (values, order, top_k), (_, K, N), target = source(a), b.shape, current_target()
    across, depth = not b.transposed, 32 * how.planes
    lines, blocks = (depth, 128 // how.block) if across else (128, max(1, depth // how.block))
    scale_bytes = 2 * lines * blocks * (1 + how.splits + how.zeros) * (2 if how.pairs else 4)
    room = target.shared_memory - 1024 - 2 * tiles.rows * 128  # less the barriers, and what storing takes
    stages = min(8, room // (2 * tiles.rows * depth + 2 * 128 * 64 + scale_bytes))
    rank = 0 if term is None else term.rows.shape[1]
    form = Form(K, N, across, depth, lines, blocks, rank, tiles.rows, stages, top_k, shuffles, target.processors)

    words = _lines(b.codes, epilogue.paired)
    if across and how.planes == 2:  # a warpgroup's 128 columns take 64 words
        words = _describe(words.base.unflatten(1, (N // 64, 32)), [64, 2, 32])
    low, factor = (None, None) if term is None else (term.rows, _lines(term.factor.mT, epilogue.paired))
    launch(
        hopper_packed_kernel, (form.programs,),
        values, order, words, b.scales, b.extra, low, factor, strided(bias), pre, c, tiles.table, tiles.total,
        form, how, epilogue, maxnreg=168,
    )  # fmt: skip
