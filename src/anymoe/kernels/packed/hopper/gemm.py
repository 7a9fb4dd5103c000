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
from anymoe.kernels.packed.dequantize import decoder_of
from anymoe.kernels.packed.hopper.loading import load
from anymoe.kernels.packed.hopper.multiplying import multiply
from anymoe.kernels.packed.hopper.ring import Form
from anymoe.kernels.packed.hopper.storing import STORED_ROWS
from anymoe.kernels.routing.schedule import Schedule
from anymoe.operands import LowRank, Rows, Shuffled, source

_ROW_BLOCKS = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))


@gluon.jit(do_not_specialize_on_alignment=["table", "total"])
def hopper_packed_kernel(
    a, order, words, scales, extra, low, factor, bias, pre, c, table, total,
    FORM: gl.constexpr, HOW: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    """`packed_rows_kernel` for 16-bit rows, with one program a processor."""
    STAGES: gl.constexpr = FORM.stages
    WORDS: gl.constexpr = 128 // HOW.planes
    FACTORS: gl.constexpr = 1 + HOW.splits + HOW.zeros
    SCALES: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0, 1] if FORM.across else [1, 0])
    KIND: gl.constexpr = gl.float32 if HOW.pairs == "" else gl.int16
    rows = gl.allocate_shared_memory(a.dtype.element_ty, [2 * STAGES, FORM.rows, 64], _ROW_BLOCKS)
    word_blocks = gl.allocate_shared_memory(gl.int16, [2 * STAGES, 128, WORDS], gl.NVMMASharedLayout(2 * WORDS, 16, 2))
    scale_blocks = gl.allocate_shared_memory(KIND, [2 * STAGES * FACTORS, 128, 128 // HOW.block], SCALES)
    fulls = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empties = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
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


def _lines(stack: torch.Tensor, paired: bool, width: int) -> TensorDescriptor:
    """Of a contiguous [G,N,n], as int16: 128 lines of that width at a time."""
    (G, N, _), words, block = stack.shape, stack.view(torch.int16).flatten(0, 1), [128, width]
    if paired:
        words, block = words.unflatten(0, (2 * G, N // 2)), [2, 64, width]
    layout = gl.NVMMASharedLayout(2 * width, 16, rank=len(block))
    return TensorDescriptor(words, list(words.shape), list(words.stride()), block, layout)


def packed_rows_on_hopper(
    a: Rows | Shuffled,
    b: Codes,
    tiles: Schedule,
    term: LowRank | None,
    bias: torch.Tensor | None,
    pre: torch.Tensor | None,
    c: torch.Tensor,
    epilogue: Epilogue,
    shuffles: int,
) -> None:
    (values, order, top_k), (_, K, N), target = source(a), b.shape, current_target()
    how = decoder_of(b, values.dtype, target, whole=not b.transposed)
    width, scale_bytes = 128 // how.planes, 128 // how.block * (1 + how.splits + how.zeros) * (2 if how.pairs else 4)
    room = target.shared_memory - 256 - 2 * STORED_ROWS.value * 128 * 2  # less the barriers, and what storing takes
    stages = room // (2 * tiles.rows * 128 + 256 * (2 * width + scale_bytes))
    rank = 0 if term is None else term.rows.shape[1]
    form = Form(K, N, not b.transposed, rank, tiles.rows, stages, top_k, shuffles, target.processors)
    words = _lines(b.codes, epilogue.paired, width)
    low, factor = (None, None) if term is None else (term.rows, _lines(term.factor.mT, epilogue.paired, width))
    launch(
        hopper_packed_kernel, (form.programs,),
        values, order, words, b.scales, b.extra, low, factor, strided(bias), pre, c, tiles.table, tiles.total,
        form, how, epilogue, maxnreg=168,
    )  # fmt: skip
