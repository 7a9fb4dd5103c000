"""The grouped GEMM whose groups cut the rows: every forward product and every input gradient."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from anymoe.activation import IDENTITY, Epilogue
from anymoe.kernels.activation import activate, add_bias, tile_columns
from anymoe.kernels.addressing import (
    at,
    cdiv,
    dot,
    halves,
    load_rows,
    ragged,
    store_rows,
    strided,
    swizzle,
)
from anymoe.kernels.device import current_target
from anymoe.kernels.fp8.scaling import accumulate, scale_product
from anymoe.kernels.gemm.choose import flattens, for_rows, precision_of
from anymoe.kernels.launch import launch
from anymoe.kernels.low_rank.factors import arranged
from anymoe.kernels.low_rank.term import term_blocks, term_of
from anymoe.kernels.routing.schedule import schedule
from anymoe.kernels.routing.spread import copied
from anymoe.operands import Groups, LowRank, Operand, Scaled, unpack


@triton.jit
def _load_weights(
    b, group, k, col_tile, K, N, DEPTH: tl.constexpr, COLS: tl.constexpr, K_CONTIGUOUS: tl.constexpr, ACT: tl.constexpr
):
    """The block of `b[group]` at row k, in the columns of `tile_columns`."""
    if not isinstance(b, tl.tensor_descriptor):
        cols, inside = tile_columns(col_tile, N, COLS, ACT)
        depth = tl.arange(0, DEPTH)
        corner = b[0] + at(group, b[1]) + at(k, b[2])
        within = at(depth, b[2])[:, None] + at(cols, b[3])[None, :]
        block = tl.load(corner + within, (depth < K - k)[:, None] & inside[None, :], other=0.0)
    elif ACT.paired:
        block = b.load([group, 0, col_tile * (COLS // 2), k]).reshape(COLS, DEPTH).T
    elif K_CONTIGUOUS:
        block = b.load([group, col_tile * COLS, k]).reshape(COLS, DEPTH).T
    else:
        block = b.load([group, k, col_tile * COLS]).reshape(DEPTH, COLS)
    return block


@triton.jit
def _product(
    a, b, group, start, count, col_tile, K, N, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr, ACT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    if isinstance(b, tl.tensor_descriptor) and ACT.paired and not K_CONTIGUOUS:
        # These halves could be joined only by way of registers, so each gets its own dot.
        HALF: tl.constexpr = COLS // 2
        gate, up = tl.zeros((ROWS, HALF), tl.float32), tl.zeros((ROWS, HALF), tl.float32)
        for k in range(0, K, DEPTH):
            rows = load_rows(a, start, count, 0, k, K, ROWS, DEPTH)
            gate = dot(rows, b.load([group, k, 0, col_tile * HALF]).reshape(DEPTH, HALF), gate, PRECISION)
            up = dot(rows, b.load([group, k, 1, col_tile * HALF]).reshape(DEPTH, HALF), up, PRECISION)
        c = tl.join(gate, up).permute(0, 2, 1).reshape(ROWS, COLS)
    else:
        c = tl.zeros((ROWS, COLS), tl.float32)
        for k in range(0, K, DEPTH):
            rows = load_rows(a, start, count, 0, k, K, ROWS, DEPTH)
            weights = _load_weights(b, group, k, col_tile, K, N, DEPTH, COLS, K_CONTIGUOUS, ACT)
            c = accumulate(rows, weights, c, PRECISION)
    return c


@triton.jit
def finish_tile(
    c, term, bias, left, right, activated, group, start, count, col_tile, cols, inside, N,
    RANK: tl.constexpr, ACT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Adds the term and the bias to a tile's sum, stores the results that are given, and returns the sum."""
    ROWS: tl.constexpr = c.shape[0]
    COLS: tl.constexpr = c.shape[1]
    HALF: tl.constexpr = COLS // 2
    if RANK > 0:  # unrolled, each step would take its own tensor memory in Triton 3.6
        for first in tl.range(0, RANK, 16, num_stages=1):
            lane = tl.arange(0, ROWS)
            rows, factor = term_blocks(term, group, start.to(tl.int64) + lane, lane < count, cols, inside, first, RANK)
            c = dot(rows, factor, c, PRECISION)
    c = add_bias(c, bias, group, cols, inside)

    low, high = halves(c)
    if left is not None:
        if ACT.paired:
            store_rows(left, start, count, col_tile * HALF, N // 2, low)
            store_rows(right, start, count, col_tile * HALF, N // 2, high)
        else:
            store_rows(left, start, count, col_tile * COLS, N, low)
            store_rows(right, start, count, col_tile * COLS + HALF, N, high)
    if activated is not None:
        DTYPE: tl.constexpr = (
            activated.dtype if isinstance(activated, tl.tensor_descriptor) else activated[0].dtype.element_ty
        )
        if ACT.gated:
            store_rows(activated, start, count, col_tile * HALF, N // 2, activate(c, ACT, DTYPE))
        else:
            store_rows(activated, start, count, col_tile * COLS, N, activate(low, ACT, DTYPE))
            store_rows(activated, start, count, col_tile * COLS + HALF, N, activate(high, ACT, DTYPE))
    return c


@triton.jit(do_not_specialize_on_alignment=["table", "total"])
def ragged_rows_kernel(
    a, b, a_scales, b_scales, term, bias, left, right, activated, table, total, K, N,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, RANK: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr, ACT: tl.constexpr, PRECISION: tl.constexpr, PERSIST: tl.constexpr,
    SPECIALIZE: tl.constexpr,
):  # fmt: skip
    """`c[rows of g] = a[rows of g] @ b[g] + bias[g]` for a [M,K] and b [G,K,N], and optionally c's activation.

    With descriptors the programs persist, and flattening the two loops lets a tile's first loads overlap the stores of
    the tile before. A gated activation needs no second product: the tile holds matching gate and up columns. `left`
    and `right` receive the halves of a tile. They are c's two halves when those are paired, and otherwise both c.
    FP8 operands come with scales [M] and [G,N]. A low-rank `term` is a further step of the sum.
    """
    row_tiles, col_tiles = tl.load(total), tl.cdiv(N, COLS)
    for tile in tl.range(
        tl.program_id(0), row_tiles * col_tiles, tl.num_programs(0), flatten=PERSIST, warp_specialize=SPECIALIZE
    ):
        row_tile, col_tile = swizzle(tile, row_tiles, col_tiles)
        entry = table + at(row_tile, 3)
        group, start, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)

        c = _product(a, b, group, start, count, col_tile, K, N, ROWS, COLS, DEPTH, K_CONTIGUOUS, ACT, PRECISION)
        cols, inside = tile_columns(col_tile, N, COLS, ACT)
        if a_scales is not None:
            lane = tl.arange(0, ROWS)
            by_col = (b_scales[0] + at(group, b_scales[1]), b_scales[2])
            c = scale_product(c, a_scales, start.to(tl.int64) + lane, lane < count, by_col, cols, inside)
        finish_tile(
            c, term, bias, left, right, activated, group, start, count, col_tile, cols, inside, N, RANK, ACT,
            "ieee" if PRECISION == "by_steps" else PRECISION,
        )  # fmt: skip


def _view(b: torch.Tensor, epilogue: Epilogue, k_contiguous: bool) -> torch.Tensor:
    """A descriptor sees b with its contiguous dimension last, and paired columns as [2, N/2]."""
    view = b.unflatten(2, (2, b.shape[2] // 2)) if epilogue.paired else b
    return view.movedim(1, -1) if k_contiguous else view


def split_results(
    c: torch.Tensor | None, activated: torch.Tensor | None, epilogue: Epilogue
) -> tuple[torch.Tensor | None, ...]:
    """The kernels' `left`, `right` and `activated`."""
    if epilogue.paired and c is not None:
        half = c.shape[1] // 2
        return c.narrow(1, 0, half), c.narrow(1, half, half), activated
    return c, c, activated


def _launch(
    rows: Operand,
    stack: Operand,
    groups: Groups,
    bias: torch.Tensor | None,
    c: torch.Tensor | None,
    activated: torch.Tensor | None,
    epilogue: Epilogue,
    term: LowRank | None,
) -> None:
    (a, a_scales, _), (b, b_scales, _) = unpack(rows), unpack(stack)
    (M, K), N, target = rows.shape, b.shape[2], current_target()
    results, k_contiguous = split_results(c, activated, epilogue), b.stride(1) == 1
    view = _view(b, epilogue, k_contiguous)
    tensors = a, view, *(result for result in results if result is not None)
    if term is not None:
        term = LowRank(term.rows, arranged(term.factor, term.rows.dtype, rank_last=k_contiguous))
    form = epilogue, k_contiguous, term is not None, bias is not None
    choice = for_rows(tensors, M // b.shape[0], N, *form)
    if choice is None and isinstance(rows, Scaled) and b_scales is not None:
        from anymoe.kernels.gemm.hopper.fp8 import fp8_rows_on_hopper

        fp8_rows_on_hopper(rows, view, b_scales, groups.offsets, bias, results, epilogue)
        return
    if choice is None:
        from anymoe.kernels.gemm.hopper.gemm import rows_on_hopper

        further = term and LowRank(term.rows, _view(term.factor, epilogue, k_contiguous))
        rows_on_hopper(rows, view, further, k_contiguous, groups.offsets, bias, results, epilogue, N)
        return

    a, (tile, descriptors, specialized) = unpack(copied(rows))[0], choice
    if epilogue.paired:
        block = [1, 2, tile.cols // 2, tile.depth] if k_contiguous else [1, tile.depth, 1, tile.cols // 2]
    else:
        block = [1, tile.cols, tile.depth] if k_contiguous else [1, tile.depth, tile.cols]
    tiles = schedule(groups, M, tile.rows)
    most, (low, rank) = tiles.most * cdiv(N, tile.cols), term_of(term)
    launch(
        ragged_rows_kernel, (min(most, target.processors * 8 // tile.warps) if descriptors else most,),
        ragged(a, [tile.rows, tile.depth], descriptors),
        TensorDescriptor.from_tensor(view, block) if descriptors else strided(b),
        strided(a_scales), strided(b_scales), low, strided(bias),
        *(ragged(out, [tile.rows, tile.cols // 2], descriptors) for out in results),
        tiles.table, tiles.total, K, N, *tile.block, rank, k_contiguous, epilogue, precision_of(a.dtype),
        descriptors and flattens(*form), specialized, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def ragged_rows(
    a: Operand,
    b: Operand,
    groups: Groups,
    bias: torch.Tensor | None = None,
    epilogue: Epilogue = IDENTITY,
    c: torch.Tensor | None = None,
    term: LowRank | None = None,
) -> torch.Tensor:
    """The activation of [M,K] x [G,K,N], plus the term. Rows past the last group are left unwritten.

    The product itself goes to c, if that is given.
    """
    (values, _, dtype), M, N = unpack(a), a.shape[0], b.shape[-1]
    if epilogue == IDENTITY:
        result = c = values.new_empty(M, N, dtype=dtype) if c is None else c
        activated = None
    else:
        result = activated = values.new_empty(M, N // (1 + epilogue.gated), dtype=dtype)
    if M and N:
        _launch(a, b, groups, bias, c, activated, epilogue, term)
    return result
