"""The grouped GEMM whose groups cut the rows: every forward product and every input gradient."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from anymoe.activation import IDENTITY, Epilogue
from anymoe.formats.codes import Codes
from anymoe.kernels.activation import activate, add_bias, gate_term, tile_columns
from anymoe.kernels.addressing import (
    aligned,
    at,
    cdiv,
    describable,
    dot,
    halves,
    load_rows,
    ragged,
    store_rows,
    strided,
    swizzle,
)
from anymoe.kernels.device import current_target, dot_precision
from anymoe.kernels.fp8.scaling import scale_product
from anymoe.kernels.gemm import hopper
from anymoe.kernels.packed.gemm import in_planes, packed_rows, packed_rows_pay
from anymoe.kernels.packed.unpack import unpack_in_turn
from anymoe.kernels.routing.schedule import schedule
from anymoe.kernels.routing.spread import copied
from anymoe.kernels.tiles import gemm_tile
from anymoe.operands import Operand, unpack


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
            c = dot(rows, _load_weights(b, group, k, col_tile, K, N, DEPTH, COLS, K_CONTIGUOUS, ACT), c, PRECISION)
    return c


@triton.jit
def ragged_rows_kernel(
    a, b, a_scales, b_scales, bias, left, right, activated, table, total, K, N,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    K_CONTIGUOUS: tl.constexpr, ACT: tl.constexpr, PRECISION: tl.constexpr, PERSIST: tl.constexpr,
):  # fmt: skip
    """`c[rows of g] = a[rows of g] @ b[g] + bias[g]` for a [M,K] and b [G,K,N], and optionally c's activation.

    With descriptors the programs persist, and flattening the two loops lets a tile's first loads overlap the stores of
    the tile before. A gated activation needs no second product: the tile holds matching gate and up columns. `left`
    and `right` receive the halves of a tile. They are c's two halves when those are paired, and otherwise both c.
    FP8 operands come with scales [M] and [G,N].
    """
    HALF: tl.constexpr = COLS // 2
    row_tiles, col_tiles = tl.load(total), tl.cdiv(N, COLS)
    for tile in tl.range(tl.program_id(0), row_tiles * col_tiles, tl.num_programs(0), flatten=PERSIST):
        row_tile, col_tile = swizzle(tile, row_tiles, col_tiles)
        entry = table + at(row_tile, 3)
        group, start, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)

        c = _product(a, b, group, start, count, col_tile, K, N, ROWS, COLS, DEPTH, K_CONTIGUOUS, ACT, PRECISION)
        cols, inside = tile_columns(col_tile, N, COLS, ACT)
        if a_scales is not None:
            lane = tl.arange(0, ROWS)
            by_col = (b_scales[0] + at(group, b_scales[1]), b_scales[2])
            c = scale_product(c, a_scales, start.to(tl.int64) + lane, lane < count, by_col, cols, inside)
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
            if ACT.gated:
                store_rows(activated, start, count, col_tile * HALF, N // 2, activate(c, ACT))
            else:
                store_rows(activated, start, count, col_tile * COLS, N, gate_term(low, ACT)[0])
                store_rows(activated, start, count, col_tile * COLS + HALF, N, gate_term(high, ACT)[0])


def _launch(
    rows: Operand,
    stack: Operand,
    offsets: torch.Tensor,
    bias: torch.Tensor | None,
    c: torch.Tensor | None,
    activated: torch.Tensor | None,
    epilogue: Epilogue,
    typical_rows: int,
) -> None:
    (a, a_scales, dtype), (b, b_scales, _) = unpack(rows), unpack(stack)
    (M, K), N = rows.shape, b.shape[2]
    if M == 0 or N == 0:
        return
    target = current_target()
    left, right = c.chunk(2, 1) if epilogue.paired and c is not None else (c, c)
    # A descriptor sees b with its contiguous dimension last, and paired columns as [2, N/2].
    k_contiguous = b.stride(1) == 1
    view = b.unflatten(2, (2, N // 2)) if epilogue.paired else b
    view = view.movedim(1, -1) if k_contiguous else view
    descriptors = describable(target, a, view, left, right, activated)
    in_halves = not epilogue.gated or (epilogue.paired and k_contiguous)  # the only gate that Hopper's kernel fuses
    if descriptors and in_halves and hopper.takes(a.dtype, typical_rows, N):
        from anymoe.kernels.gemm.hopper.gemm import rows_on_hopper

        rows_on_hopper(rows, view, k_contiguous, offsets, bias, (left, right, activated), epilogue, N)
        return
    if hopper.REHEARSING.get():
        return

    a = unpack(copied(rows))[0]
    tile = gemm_tile(target, a.dtype, typical_rows, N, descriptors or aligned(a, view, left, right, activated), dtype)
    if epilogue.paired:
        block = [1, 2, tile.cols // 2, tile.depth] if k_contiguous else [1, tile.depth, 1, tile.cols // 2]
    else:
        block = [1, tile.cols, tile.depth] if k_contiguous else [1, tile.depth, tile.cols]

    table, _, total, _ = schedule(offsets, M, tile.rows)
    most_tiles = len(table) * cdiv(N, tile.cols)
    programs = min(most_tiles, target.processors * 8 // tile.warps) if descriptors else most_tiles
    ragged_rows_kernel[(programs,)](
        ragged(a, [tile.rows, tile.depth], descriptors),
        TensorDescriptor.from_tensor(view, block) if descriptors else strided(b),
        strided(a_scales), strided(b_scales), strided(bias),
        *(ragged(out, [tile.rows, tile.cols // 2], descriptors) for out in (left, right, activated)),
        table, total, K, N, *tile.block, k_contiguous, epilogue, dot_precision(target, a.dtype), descriptors,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


def _multiply(
    a: Operand,
    b: Operand | Codes,
    offsets: torch.Tensor,
    bias: torch.Tensor | None,
    c: torch.Tensor | None,
    activated: torch.Tensor | None,
    epilogue: Epilogue,
) -> None:
    """Packed weights are decoded a few experts at a time, each run with a launch of its own."""
    rows = a.shape[0]
    typical = rows // (offsets.shape[0] - 1)
    if not isinstance(b, Codes):
        _launch(a, b, offsets, bias, c, activated, epilogue, typical)
    elif rows:
        for start, stop, weights in unpack_in_turn(b, unpack(a)[2], rows):
            part = None if bias is None else bias[start:stop]
            _launch(a, weights, offsets[start : stop + 1], part, c, activated, epilogue, typical)


def _new_result(a: Operand, b: Operand | Codes, narrower: int) -> torch.Tensor:
    values, _, dtype = unpack(a)
    return values.new_empty(a.shape[0], b.shape[-1] // narrower, dtype=dtype)


def ragged_rows(
    a: Operand, b: Operand | Codes, offsets: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """[M,K] x [G,K,N] -> [M,N]. Rows past the last group are left unwritten."""
    if isinstance(a, torch.Tensor) and isinstance(b, Codes) and packed_rows_pay(len(a), b):
        return packed_rows(in_planes(a, b), b, offsets, bias)
    c = _new_result(a, b, 1)
    _multiply(a, b, offsets, bias, c, None, IDENTITY)
    return c


def ragged_rows_activated(
    a: Operand,
    b: Operand | Codes,
    offsets: torch.Tensor,
    bias: torch.Tensor | None,
    epilogue: Epilogue,
    pre: torch.Tensor | None = None,
) -> torch.Tensor:
    """The activation of `ragged_rows`. The product itself goes to `pre`, if that is given."""
    if pre is None and isinstance(a, torch.Tensor) and isinstance(b, Codes) and packed_rows_pay(len(a), b):
        return packed_rows(in_planes(a, b), b, offsets, bias, epilogue)
    activated = _new_result(a, b, 1 + epilogue.gated)
    _multiply(a, b, offsets, bias, pre, activated, epilogue)
    return activated
