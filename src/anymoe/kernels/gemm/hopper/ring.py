"""The ring of stages between the loading and the multiplying warps.

A tile is [128, 256]. Two warpgroups each sum 64 of its rows, in steps of 64. A stage holds one step's operands. Its
`full` barrier opens when they have arrived, and its `empty` one when both warpgroups have read them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

LEAST_STEPS = gl.constexpr(4)  # a tile is stored in quarters, one during each of the next tile's first steps
FAR = gl.constexpr(2**30)  # the rows of a ragged descriptor: a group is placed at their end, so that it ends with them
BLOCKS = gl.constexpr(gl.NVMMASharedLayout(128, 16))

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in Triton 3.7


class Form(NamedTuple):
    """What a kernel is compiled for."""

    reduces: bool  # the groups cut the sum, as in `ragged_reduction`; otherwise the rows, as in `ragged_rows`
    k_contiguous: bool  # b is stored [N,K]
    gathers: str  # "a" or "b" if that operand still holds tokens
    top_k: int
    programs: int
    further: int = 0  # steps that follow the product's own, for a low-rank term
    stages: int = 4


@gluon.jit
def ring_of(a_blocks, b_blocks, FORM: gl.constexpr):
    """The blocks, their barriers, and the room for `tiles.announce`."""
    STAGES: gl.constexpr = FORM.stages
    gl.static_assert(STAGES <= 4, "with more, a notice could be overwritten before it is read")
    fulls = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empties = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(fulls.index(stage), 1 if FORM.gathers == "" else 129)  # every thread that gathers arrives too
        mbarrier.init(empties.index(stage), 2)
    fence_async_shared()
    notices = gl.allocate_shared_memory(gl.int32, [32, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return a_blocks, b_blocks, fulls, empties, notices


@gluon.jit
def new_ring(DTYPE: gl.constexpr, FORM: gl.constexpr):
    """For 16-bit operands."""
    STAGES: gl.constexpr = FORM.stages
    a_blocks = gl.allocate_shared_memory(DTYPE, [2 * STAGES, 64, 64], BLOCKS)
    b_blocks = gl.allocate_shared_memory(DTYPE, [STAGES, 256, 64] if FORM.k_contiguous else [STAGES, 64, 256], BLOCKS)
    return ring_of(a_blocks, b_blocks, FORM)


@gluon.jit
def advance(ring, stage, phase):
    last = stage == ring[2].shape[0] - 1
    return gl.where(last, 0, stage + 1), phase ^ last.to(gl.int32)


@gluon.jit
def claim(ring, stage, phase):
    """Waits until a stage may be filled, and returns its `full` barrier."""
    mbarrier.wait(ring[3].index(stage), phase)
    barrier()  # no warp may fall a whole round behind
    return ring[2].index(stage)


@gluon.jit
def release(ring, stage, phase):
    barrier()
    mbarrier.arrive(ring[3].index(stage))
    return advance(ring, stage, phase)


@gluon.jit
def pass_over(ring, stage, phase, steps):
    """Releases stages unread. A group's last tile may have no rows for a warpgroup."""
    for _ in range(steps):
        mbarrier.wait(ring[2].index(stage), phase)
        stage, phase = release(ring, stage, phase)
    return stage, phase
