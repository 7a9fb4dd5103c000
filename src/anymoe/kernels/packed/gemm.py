"""The grouped GEMM that decodes packed weights in its registers, at any number of rows and in both directions.

The weights are the dot's left operand, since only that one may stay in registers and only the right one can be narrow.
"""

import torch
import triton
import triton.language as tl

from anymoe.activation import IDENTITY, Epilogue
from anymoe.formats.codes import FORMATS, Codes, Stack
from anymoe.kernels.activation import activate, add_bias, tile_columns
from anymoe.kernels.addressing import at, cdiv, dot, span, strided
from anymoe.kernels.device import current_target, dot_precision
from anymoe.kernels.gemm.choose import hopper_packed_height, packed_on_hopper, packed_tile
from anymoe.kernels.launch import launch
from anymoe.kernels.low_rank.factors import arranged
from anymoe.kernels.low_rank.term import add_term, term_of
from anymoe.kernels.packed.dequantize import decoder_of, dequantize, factors
from anymoe.kernels.packed.order import dealt, paired, run_of, shuffle, undealt
from anymoe.kernels.packed.unpack import unpack
from anymoe.kernels.routing.schedule import schedule
from anymoe.operands import SHORT, Gathered, Groups, LowRank, Rows, Shuffled, source


@triton.jit
def _decode(
    weights, line, inside, nth, COUNT: tl.constexpr, WIDTH: tl.constexpr, WHOLE: tl.constexpr, HOW: tl.constexpr,
    DTYPE: tl.constexpr,
):  # fmt: skip
    """The nth COUNT weights of some lines of WIDTH, and zeros outside them. Unless WHOLE, without global scales."""
    words, scales, extra = weights
    WORDS: tl.constexpr = COUNT // HOW.planes
    BLOCKS: tl.constexpr = (COUNT + HOW.block - 1) // HOW.block
    ALL_BLOCKS: tl.constexpr = (WIDTH + HOW.block - 1) // HOW.block
    word = nth * WORDS + tl.arange(0, WORDS)
    block = (nth * BLOCKS if HOW.block <= COUNT else nth // (HOW.block // COUNT)) + tl.arange(0, BLOCKS)
    exists = inside[:, None] & ((word < WIDTH // HOW.planes) | (WIDTH % COUNT == 0))[None, :]
    codes = tl.load(words + (line * (WIDTH // HOW.planes))[:, None] + word[None, :], exists, other=0)
    place = (line * ALL_BLOCKS)[:, None] + block[None, :]
    exists = inside[:, None] & ((block < ALL_BLOCKS) | (WIDTH % COUNT == 0))[None, :]
    more = None
    if HOW.zeros:
        more = tl.load(extra + place, exists, other=0)
    elif HOW.format == "nvfp4" and WHOLE:
        more = tl.load(extra + line, inside, other=0.0)[:, None]
    ready = factors(tl.load(scales + place, exists, other=0), more, HOW, DTYPE)
    return dequantize(codes.reshape(line.shape[0], BLOCKS, WORDS // BLOCKS), ready, HOW, DTYPE)


@triton.jit
def _product(
    a, row, live, weights, expert, col_tile, K: tl.constexpr, N: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    ACROSS: tl.constexpr, RUN: tl.constexpr, HOW: tl.constexpr, ACT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """[COLS, ROWS], in the order of `tile_columns`."""
    DTYPE: tl.constexpr = a.dtype.element_ty
    cols, inside = tile_columns(col_tile, N, COLS, ACT)
    line = at(expert, N) + tl.where(inside, cols, 0)
    total = tl.zeros((COLS, row.shape[0]), tl.float32)
    for step in range((K + DEPTH - 1) // DEPTH):
        k = step * DEPTH + tl.arange(0, DEPTH)
        exists = (k < K) | (K % DEPTH == 0)
        if ACROSS:
            left = _decode(weights, at(expert, K) + k, exists, col_tile, COLS, N, True, HOW, DTYPE)
            left = dealt(left.T, HOW.planes)
        else:
            left = _decode(weights, line, tl.full((COLS,), True, tl.int1), step, DEPTH, K, False, HOW, DTYPE)
        right = tl.load(a + at(row, K)[None, :] + k[:, None], live[None, :] & exists[:, None], other=0.0)
        if RUN:
            left, right = paired(left, HOW.planes, RUN), paired(right.T, HOW.planes, RUN).T
        total = dot(left, right, total, PRECISION)
    if ACROSS:
        total = undealt(total, HOW.planes)
    elif HOW.format == "nvfp4":
        total *= tl.load(weights[2] + line)[:, None] * HOW.shortfall
    return total


@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["table", "tiles"])
def packed_rows_kernel(
    a, order, weights, term, bias, pre, c, table, tiles, offsets, experts, M, K: tl.constexpr, N: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, TOP_K: tl.constexpr, RANK: tl.constexpr,
    ACROSS: tl.constexpr, RUN: tl.constexpr, HOW: tl.constexpr, ACT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`c[rows of g] = activation(a[rows of g] @ b[e] + term + bias[e])` for b [E,K,N], with `e = experts[g]`, or g.

    A program takes some columns of a tile from the `table`; or of a whole group from `offsets`; or of all M rows. The
    sum runs along b's lines of codes, or ACROSS them.
    """
    WIDTH: tl.constexpr = N // 2 if ACT.gated else N
    COL_TILES: tl.constexpr = (N + COLS - 1) // COLS
    nth, col_tile = tl.program_id(0) // COL_TILES, tl.program_id(0) % COL_TILES
    if table is not None:
        entry, exists = table + at(nth, 3), nth < tl.load(tiles)
        expert, start, count = tl.load(entry, exists, 0), tl.load(entry + 1, exists, 0), tl.load(entry + 2, exists, 0)
    else:
        start = 0 if offsets is None else tl.load(offsets + nth)
        count = M if offsets is None else tl.load(offsets + nth + 1) - start
        expert = nth if experts is None else tl.load(experts + nth)
    cols, inside = tile_columns(col_tile, N, COLS, ACT)

    for first in range(0, count, ROWS):
        live = tl.arange(0, ROWS) < count - first
        row = tl.cast(start, tl.int64) + first + tl.arange(0, ROWS)
        token = row if order is None else tl.load(order + row, live, other=0) // TOP_K
        total = _product(a, token, live, weights, expert, col_tile, K, N, COLS, DEPTH, ACROSS, RUN, HOW, ACT, PRECISION)
        total = add_term(total, term, expert, row, live, cols, inside, RANK, PRECISION)
        total = add_bias(total.T, bias, expert, cols, inside)
        if pre is not None:
            tl.store(pre + (row * N)[:, None] + cols[None, :], total, live[:, None] & inside[None, :])
        out = activate(total, ACT, c.dtype.element_ty)
        col = span(col_tile, out.shape[1])
        tl.store(c + (row * WIDTH)[:, None] + col[None, :], out, live[:, None] & (col < WIDTH)[None, :])


def _new_result(
    a: Rows | Shuffled, N: int, epilogue: Epilogue, pre: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """And where the product goes beside it, if anywhere."""
    if epilogue == IDENTITY and pre is not None:
        return pre, None
    return source(a)[0].new_empty(a.shape[0], N // (1 + epilogue.gated)), pre


def portable_packed_rows(
    a: Rows,
    b: Codes,
    groups: Groups | None = None,
    bias: torch.Tensor | None = None,
    epilogue: Epilogue = IDENTITY,
    pre: torch.Tensor | None = None,
    term: LowRank | None = None,
    experts: torch.Tensor | None = None,
) -> torch.Tensor:
    """Without `groups`, all rows are one. With `experts`, each group has its own."""
    (G, K, N), M, target, (values, order, top_k) = b.shape, a.shape[0], current_target(), source(a)
    c, pre = _new_result(a, N, epilogue, pre)
    if c.numel() == 0:
        return c
    how = decoder_of(b, values.dtype, target, whole=not b.transposed)
    tile = packed_tile(values.dtype, M, b, bool(how.pairs))
    places: tuple[torch.Tensor | None, ...]
    count, places = (
        G if experts is None else experts.shape[0],
        (None, None, groups.offsets if groups else None, experts),
    )
    if groups is not None and experts is None and 2 * M > SHORT * G:
        tiles = schedule(groups, M, max(tile.rows, SHORT))
        count, places = tiles.most, (tiles.table, tiles.total, None, None)
    run = run_of(b, how) if how.pairs and b.transposed and tile.warps < 4 else 0
    weights, (low, rank) = (b.codes.view(torch.int16), b.scales, b.extra), term_of(term)
    launch(
        packed_rows_kernel, (count * cdiv(N, tile.cols),),
        values.contiguous(), order, weights, low, strided(bias), pre, c, *places, M, K, N, *tile.block, top_k, rank,
        not b.transposed, run, how, epilogue, dot_precision(target, values.dtype),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return c


def packed_rows(
    a: Rows | Shuffled,
    b: Codes,
    groups: Groups,
    bias: torch.Tensor | None,
    epilogue: Epilogue,
    pre: torch.Tensor | None,
    term: LowRank | None,
    reader: Stack | None,
) -> torch.Tensor | Shuffled:
    """As `ragged_rows`. `reader` is the stack [G,N,K] that will multiply the result, which may want it `Shuffled`."""
    values, M = source(a)[0], a.shape[0]
    if term is not None:
        term = LowRank(term.rows, arranged(term.factor, values.dtype, rank_last=True))
    if not isinstance(a, Shuffled) and not packed_on_hopper(values.dtype, M, b, epilogue):
        return portable_packed_rows(a, b, groups, bias, epilogue, pre, term)
    from anymoe.kernels.packed.hopper.gemm import packed_rows_on_hopper

    if not isinstance(a, Shuffled):  # tokens that are still to be gathered are shuffled first, being fewer
        values = shuffle(values, FORMATS[b.format].planes).values if b.transposed else _aligned(values)
        a = a._replace(tokens=values) if isinstance(a, Gathered) else values
    (c, pre), planes = _new_result(a, b.shape[2], epilogue, pre), 0
    if isinstance(reader, Codes) and epilogue != IDENTITY and packed_on_hopper(c.dtype, M, reader.mT, IDENTITY):
        planes = FORMATS[reader.format].planes
    tiles = schedule(groups, M, hopper_packed_height(M, len(b.codes)))
    packed_rows_on_hopper(a, b, tiles, term, bias, pre, c, epilogue, planes)
    return Shuffled(c, planes) if planes else c


def _aligned(x: torch.Tensor) -> torch.Tensor:
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.new_empty(x.shape).copy_(x)


def packed_linear(x: torch.Tensor, weight: Codes) -> torch.Tensor:
    """`x @ weight[0].T`. One matrix soon has rows enough to pay for being decoded into memory."""
    if not weight.transposed and 0 < x.shape[0] <= 2 * SHORT:
        return portable_packed_rows(x, weight.mT)
    return torch.mm(x, unpack(weight, x.dtype).flatten(0, 1).mT, out=x.new_empty(x.shape[0], weight.shape[1]))
