"""The grouped GEMM whose groups cut the sum: every weight gradient."""

import torch
import triton
import triton.language as tl
from triton.tools.ragged_tma import load_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

from anymoe.kernels import addressing
from anymoe.kernels.addressing import at, cdiv, halves, load_rows, load_rows_transposed, span, store_rows, swizzle
from anymoe.kernels.device import current_target
from anymoe.kernels.fp8.quantize_chunks import quantize_chunks
from anymoe.kernels.fp8.scaling import accumulate, scale_product
from anymoe.kernels.gemm.choose import Choice, chunk_rows, for_reduction, precision_of
from anymoe.kernels.launch import launch
from anymoe.kernels.routing.schedule import schedule
from anymoe.kernels.routing.spread import copied
from anymoe.operands import Groups, Operand, Rows, unpack


@triton.jit
def _load_chunks(a, b, start, count, step, row, col, M, N, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr):
    """One step's operands from the layout of `quantize_chunks`."""
    if isinstance(a, tl.tensor_descriptor):
        left = load_ragged(a, start, count, [step, row, 0]).reshape(ROWS, DEPTH)
        right = load_ragged(b, start, count, [step, col, 0]).reshape(COLS, DEPTH).T
    else:
        chunk, depth = tl.cast(start, tl.int64) + step, tl.where(step < count, DEPTH, 0)
        left = load_rows((a[0] + at(chunk, a[1]), a[2], a[3]), 0, M, row, 0, depth, ROWS, DEPTH)
        right = load_rows_transposed((b[0] + at(chunk, b[1]), b[2], b[3]), 0, N, col, 0, depth, COLS, DEPTH)
    return left, right


@triton.jit
def _store(c, group, row, col, M, N, block):
    if isinstance(c, tl.tensor_descriptor):
        c.store([group, row, col], block.to(c.dtype).reshape(1, block.shape[0], block.shape[1]))
    else:
        store_rows((c[0] + at(group, c[1]), c[2], c[3]), row, M - row, col, N, block)


@triton.jit
def store_halves(c, group, row, col, M, N, total):
    low, high = halves(total)
    _store(c, group, row, col, M, N, low)
    _store(c, group, row, col + low.shape[1], M, N, high)


@triton.jit
def _sum_tile(
    a, b, a_scales, b_scales, c, group, start, count, row_tile, col_tile, M, N,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    row, col = row_tile * ROWS, col_tile * COLS
    total = tl.zeros((ROWS, COLS), tl.float32)
    steps = tl.maximum(tl.cdiv(count, DEPTH) if a_scales is None else count, 1)
    tl.assume(steps > 0)  # Triton flattens only loops that it knows to run; an empty group loads zeros
    for step in range(steps):
        if a_scales is None:
            left = load_rows_transposed(a, start, count, step * DEPTH, row, M, DEPTH, ROWS)
            right = load_rows(b, start, count, step * DEPTH, col, N, DEPTH, COLS)
        else:
            left, right = _load_chunks(a, b, start, count, step, row, col, M, N, ROWS, COLS, DEPTH)
        total = accumulate(left, right, total, PRECISION)
    if a_scales is not None:
        rows, cols = span(row_tile, ROWS), span(col_tile, COLS)
        by_row, by_col = (a_scales + at(group, M), 1), (b_scales + at(group, N), 1)
        total = scale_product(total, by_row, rows, rows < M, by_col, cols, cols < N)
    store_halves(c, group, row, col, M, N, total)


@triton.jit(do_not_specialize=["groups"])
def ragged_reduction_kernel(
    a, b, a_scales, b_scales, c, offsets, groups, M, N, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    PRECISION: tl.constexpr, PERSIST: tl.constexpr, SPECIALIZE: tl.constexpr,
):  # fmt: skip
    """`c[g] = a[rows of g].T @ b[rows of g]` for a [R,M] and b [R,N]. With scales, `offsets` counts FP8 chunks.

    One program sums a tile over all of its group's rows, so there are no atomics and an empty group stores zeros.
    """
    row_tiles, col_tiles = tl.cdiv(M, ROWS), tl.cdiv(N, COLS)
    per_group = row_tiles * col_tiles
    for tile in tl.range(
        tl.program_id(0), groups * per_group, tl.num_programs(0), flatten=PERSIST, warp_specialize=SPECIALIZE
    ):
        group = tile // per_group
        start = tl.load(offsets + group)
        count = tl.load(offsets + group + 1) - start
        row_tile, col_tile = swizzle(tile % per_group, row_tiles, col_tiles)
        _sum_tile(
            a, b, a_scales, b_scales, c, group, start, count, row_tile, col_tile, M, N, ROWS, COLS, DEPTH, PRECISION
        )


def _launch(left: Operand, right: Operand, c: torch.Tensor, offsets: torch.Tensor, choice: Choice) -> torch.Tensor:
    (a, a_scales, _), (b, b_scales, _), (G, M, N) = unpack(left), unpack(right), c.shape
    (tile, descriptors, specialized), target = choice, current_target()
    a_block, b_block = ([tile.depth, n] if a_scales is None else [1, n, tile.depth] for n in (tile.rows, tile.cols))
    tiles = G * cdiv(M, tile.rows) * cdiv(N, tile.cols)
    programs = min(tiles, target.processors * 8 // tile.warps) if descriptors else tiles
    launch(
        ragged_reduction_kernel, (programs,),
        addressing.ragged(a, a_block, descriptors), addressing.ragged(b, b_block, descriptors), a_scales, b_scales,
        TensorDescriptor.from_tensor(c, [1, tile.rows, tile.cols // 2]) if descriptors else addressing.strided(c),
        offsets, G, M, N, *tile.block, precision_of(a.dtype), descriptors, specialized,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return c


def _new_result(a: Rows, b: Rows, offsets: torch.Tensor) -> torch.Tensor:
    return unpack(a)[0].new_empty(offsets.shape[0] - 1, a.shape[1], b.shape[1])


def ragged_reduction(a: Rows, b: Rows, groups: Groups) -> torch.Tensor:
    """[R,M] and [R,N] -> [G,M,N]. Rows past the last group are never read."""
    c = _new_result(a, b, groups.offsets)
    if c.numel() == 0 or a.shape[0] == 0:
        return c.zero_()
    if (choice := for_reduction(unpack(a)[0], unpack(b)[0], c)) is None:
        from anymoe.kernels.gemm.hopper.gemm import reduction_on_hopper

        reduction_on_hopper(a, b, c, groups.offsets)
        return c
    return _launch(copied(a), copied(b), c, groups.offsets, choice)


def ragged_reduction_fp8(a: Rows, b: Rows, groups: Groups, fp8: torch.dtype) -> torch.Tensor:
    """`ragged_reduction`, with both operands quantized first."""
    c, rows = _new_result(a, b, groups.offsets), a.shape[0]
    if c.numel() == 0 or rows == 0:
        return c.zero_()
    chunks = schedule(groups, rows, chunk_rows(fp8, c))
    left, right = (quantize_chunks(operand, groups.offsets, chunks, fp8) for operand in (a, b))
    if (choice := for_reduction(left.values, right.values, c)) is None:
        from anymoe.kernels.gemm.hopper.fp8 import fp8_reduction_on_hopper

        fp8_reduction_on_hopper(left, right, c, chunks.offsets)
        return c
    return _launch(left, right, c, chunks.offsets, choice._replace(tile=choice.tile._replace(depth=chunks.rows)))
