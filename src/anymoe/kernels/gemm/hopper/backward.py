"""The product that gives the activation's incoming gradient, with `activation_backward_kernel`'s work on each tile.

That work spills in the multiplying warps, so a fourth warpgroup does it while they sum the next tile. They hand it the
tile on a tray: eight blocks of shared memory, in the place of the ring's fourth stage, and two barriers.
"""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from anymoe.activation import Epilogue
from anymoe.kernels.activation import gate_term, up_term
from anymoe.kernels.addressing import at, cdiv, span
from anymoe.kernels.gemm.hopper.gemm import form_of, in_groups, start_step, whole
from anymoe.kernels.gemm.hopper.loading import WIDE, load
from anymoe.kernels.gemm.hopper.ring import BLOCKS, barrier, new_ring, pass_over, release
from anymoe.kernels.gemm.hopper.storing import quarter_of, to_words
from anymoe.kernels.gemm.hopper.tiles import COL_TILE, END, ROWS_LEFT, STEPS, following, has_tile, told, turns_for
from anymoe.kernels.launch import launch
from anymoe.kernels.low_rank.factors import arranged
from anymoe.operands import LowRank, Rows, Sorted

# Two instructions a step. ptxas refuses one of the tile's whole width in a kernel of 512 threads.
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))


@gluon.jit
def _multiply(ring, tray, HALF: gl.constexpr, FORM: gl.constexpr):
    blocks, laden, cleared = tray
    stage, phase, notice = 0, 0, 0
    while has_tile(ring, notice, stage, phase):
        steps, total = told(ring, notice, STEPS), gl.zeros((64, 256), gl.float32, _SUMS)
        busy = gl.where(told(ring, notice, ROWS_LEFT) > 64 * HALF, steps, 0)
        for _ in range(busy):
            total = hopper.warpgroup_mma_wait(0, deps=(start_step(ring, stage, phase, total, True, HALF, FORM),))
            stage, phase = release(ring, stage, phase)
        stage, phase = pass_over(ring, stage, phase, steps - busy)

        words = to_words(total, blocks.dtype)
        mbarrier.wait(cleared, notice & 1 ^ 1)
        for quarter in gl.static_range(4):
            blocks.index(4 * HALF + quarter).store(quarter_of(words, quarter, blocks.dtype))
        barrier()
        mbarrier.arrive(laden)
        notice = following(notice)
    mbarrier.wait(cleared, notice & 1 ^ 1)  # once more, for the notice that no tile follows
    barrier()
    mbarrier.arrive(laden)


@gluon.jit
def _is_laden(ring, tray, notice):
    mbarrier.wait(tray[1], notice & 1)
    return told(ring, notice, STEPS) > 0


@gluon.jit
def _place(tile, width, N, block, PART: gl.constexpr):
    """Sixteen rows of one of a tile's eight blocks: a 64-bit corner, offsets from it, and which exist."""
    first, rows, col_tile = tile
    top, left = block // 4 * 64 + PART * 16, (col_tile * 4 + block % 4) * 64
    row, col = gl.arange(0, 16, gl.SliceLayout(1, WIDE))[:, None], gl.arange(0, 64, gl.SliceLayout(0, WIDE))[None, :]
    return (first + top) * width + left, row * width + col, (row < rows - top) & (col < N - left)


@gluon.jit
def _read(pre, tile, N, block, PART: gl.constexpr):
    corner, offsets, inside = _place(tile, 2 * N, N, block, PART)
    gate = gl.load(pre + corner + offsets, inside, other=0.0, cache_modifier=".cg")
    return gate, gl.load(pre + corner + N + offsets, inside, other=0.0, cache_modifier=".cg")


@gluon.jit
def _differentiate(blocks, pair, weight, results, tile, N, block, PART: gl.constexpr, ACT: gl.constexpr):
    """Returns the rows' share of their weights' gradient."""
    grad_pre, weighted, _ = results
    g = blocks.index(block).slice(16 * PART, 16).load(WIDE).to(gl.float32)
    value, slope = gate_term(pair[0].to(gl.float32), ACT)
    factor, up_slope = up_term(pair[1].to(gl.float32), ACT)
    corner, offsets, inside = _place(tile, 2 * N, N, block, PART)
    gl.store(grad_pre + corner + offsets, weight * g * slope * factor, inside)
    gl.store(grad_pre + corner + N + offsets, weight * g * value * up_slope, inside)
    value *= factor
    corner, offsets, inside = _place(tile, N, N, block, PART)
    gl.store(weighted + corner + offsets, weight * value, inside)
    return gl.sum(g * value, 1)


@gluon.jit
def _weights(weights, order, rows):
    lane = gl.arange(0, 16, gl.SliceLayout(1, WIDE))
    slot = gl.load(order + lane, lane < rows, other=0)
    return gl.load(weights + slot, lane < rows, other=0.0).to(gl.float32)[:, None]


@gluon.jit
def _rotate(four, last):
    return four[1], four[2], four[3], last


@gluon.jit
def _finish(ring, tray, pre, weights, order, results, N, ACT: gl.constexpr):
    """A block goes in four parts, for want of registers. Each part's pre-activation is asked for a block ahead."""
    notice, lane, col_tiles = 0, gl.arange(0, 16, gl.SliceLayout(1, WIDE)), gl.cdiv(N, 256)
    while _is_laden(ring, tray, notice):
        rows = told(ring, notice, ROWS_LEFT)
        first, rows = told(ring, notice, END).to(gl.int64) - rows, gl.minimum(rows, 128)
        tile = first, rows, told(ring, notice, COL_TILE)
        pairs = [_read(pre, tile, N, 0, part) for part in (0, 1, 2, 3)]
        for top in range(0, rows, 64):
            factors = [_weights(weights, order + first + top + row, rows - top - row) for row in (0, 16, 32, 48)]
            sums = [gl.zeros_like(lane).to(gl.float32) for _ in (0, 1, 2, 3)]
            for block in range(top // 16, top // 16 + 4):
                for part in gl.static_range(4):
                    share = _differentiate(tray[0], pairs[0], factors[part], results, tile, N, block, part, ACT)
                    pairs = _rotate(pairs, _read(pre, tile, N, block + 1, part))
                    sums = _rotate(sums, sums[0] + share)
            for part in gl.static_range(4):
                row = top + 16 * part + lane
                gl.store(results[2] + (first + row) * col_tiles + tile[2], sums[part], row < rows)
        barrier()
        mbarrier.arrive(tray[2])
        notice = following(notice)


@gluon.jit(do_not_specialize=["counter", "draws", "offsets", "groups"])
def hopper_backward_kernel(
    a, b, low, factor, order, pre, weights, grad_pre, weighted, shares, counter, draws, offsets, groups, N, K,
    FORM: gl.constexpr, ACT: gl.constexpr,
):  # fmt: skip
    DTYPE: gl.constexpr = pre.dtype.element_ty
    blocks = gl.allocate_shared_memory(DTYPE, [8, 64, 64], BLOCKS)
    laden = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    cleared = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(laden, 2)
    mbarrier.init(cleared, 1)
    ring, tray = new_ring(DTYPE, FORM), (blocks, laden, cleared)
    gl.warp_specialize(  # `_finish` comes first: as a later part, its addresses would crowd the others' registers
        [
            (_finish, (ring, tray, pre, weights, order, (grad_pre, weighted, shares), N, ACT)),
            (_multiply, (ring, tray, 0, FORM)),
            (_multiply, (ring, tray, 1, FORM)),
            (load, (a, b, low, factor, order, (counter, draws), (offsets, groups, None, N, K), ring, FORM)),
        ],
        [4, 4, 4],
        [160, 160, 40] if FORM.gathers == "" else [160, 160, 48],  # registers; `_finish` gets the rest of 4 x 128
    )


@triton.jit(do_not_specialize=["slots"])
def sum_shares_kernel(shares, inverse, more, grad_weights, slots, count, BLOCK: tl.constexpr):
    """Adds a row's `count` shares, one from each column of tiles, in a fixed order."""
    slot = span(tl.program_id(0), BLOCK)
    row = tl.load(inverse + slot, slot < slots, other=-1)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in range(count):
        total += tl.load(shares + at(row, count) + part, row >= 0, other=0.0)
    if more is not None:
        total += tl.load(more + slot, row >= 0, other=0.0)
    tl.store(grad_weights + slot, total, slot < slots)


def backward_on_hopper(
    grad: Rows,
    b: torch.Tensor,
    term: LowRank | None,
    pre: torch.Tensor,
    weights: torch.Tensor,
    slots: Sorted,
    more: torch.Tensor | None,
    epilogue: Epilogue,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The gradient of `pre`, the weighted activation and the gradient of `weights`. Skipped rows are left unwritten."""
    R, (G, K, N), k_contiguous = pre.shape[0], b.shape, b.stride(1) == 1
    block, form = [1, 256, 64] if k_contiguous else [1, 64, 256], form_of(grad, b, False, k_contiguous)[0]
    operands = [in_groups(grad), whole(b.mT if k_contiguous else b, block), None, None]
    if term is not None and term.rows.shape[1]:
        factor = arranged(term.factor, term.rows.dtype, rank_last=k_contiguous)
        operands[2:] = in_groups(term.rows), whole(factor.mT if k_contiguous else factor, block)
        form = form._replace(further=cdiv(term.rows.shape[1], 64))
    grad_pre, weighted, grad_weights = pre.new_empty(pre.shape), pre.new_empty(R, N), weights.new_empty(weights.shape)
    shares, count = pre.new_empty(R, cdiv(N, 256), dtype=torch.float32), weights.numel()
    launch(
        hopper_backward_kernel, (form.programs,), *operands, slots.order, pre.contiguous(), weights.contiguous(),
        grad_pre, weighted, shares, *turns_for(slots.offsets, R * K * N), slots.offsets, G, N, K,
        form._replace(stages=3), epilogue, maxnreg=128,
    )  # fmt: skip
    grid = (cdiv(count, 256),)
    launch(sum_shares_kernel, grid, shares, slots.inverse, more, grad_weights, count, shares.shape[1], 256)
    return grad_pre, weighted, grad_weights
