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
from anymoe.kernels.gemm.choose import packed_on_hopper_rows, packed_tile
from anymoe.kernels.launch import launch
from anymoe.kernels.low_rank.factors import arranged
from anymoe.kernels.low_rank.term import add_term, term_of
from anymoe.kernels.packed.dequantize import decoder_of, dequantize, factors
from anymoe.kernels.packed.order import SPAN, dealt, padded, place_of, shuffle, shuffled, undealt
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
    ACROSS: tl.constexpr, HOW: tl.constexpr, ACT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """[COLS, ROWS], in the order of `tile_columns`."""
    DTYPE: tl.constexpr = a.dtype.element_ty
    WIDTH: tl.constexpr = K if ACROSS else (K + SPAN - 1) // SPAN * SPAN
    cols, inside = tile_columns(col_tile, N, COLS, ACT)
    line = at(expert, N) + tl.where(inside, cols, 0)
    total = tl.zeros((COLS, row.shape[0]), tl.float32)
    for step in range((K + DEPTH - 1) // DEPTH):
        k = step * DEPTH + tl.arange(0, DEPTH)
        exists = (k < WIDTH) | (WIDTH % DEPTH == 0)
        if ACROSS:
            left = _decode(weights, at(expert, K) + k, exists, col_tile, COLS, N, True, HOW, DTYPE)
            left = dealt(left.T, HOW.planes)
        else:
            left = _decode(weights, line, tl.full((COLS,), True, tl.int1), step, DEPTH, K, False, HOW, DTYPE)
            left = shuffled(left, HOW.planes)
        right = tl.load(a + at(row, WIDTH)[None, :] + k[:, None], live[None, :] & exists[:, None], other=0.0)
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
    ACROSS: tl.constexpr, SHUFFLES: tl.constexpr, HOW: tl.constexpr, ACT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`c[rows of g] = activation(a[rows of g] @ b[e] + term + bias[e])` for b [E,K,N], with `e = experts[g]`, or g.

    A program takes some columns of a tile from the `table`; or of a whole group from `offsets`; or of all M rows. The
    sum runs along b's lines of codes, for which a is shuffled, or ACROSS them. With SHUFFLES, c is shuffled too.
    """
    DTYPE: tl.constexpr = a.dtype.element_ty
    WIDTH: tl.constexpr = N // 2 if ACT.gated else N
    STORED: tl.constexpr = (WIDTH + SPAN - 1) // SPAN * SPAN if SHUFFLES else WIDTH
    MADE: tl.constexpr = COLS // 2 if ACT.gated else COLS
    COL_TILES: tl.constexpr = (STORED + MADE - 1) // MADE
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
        total = _product(a, token, live, weights, expert, col_tile, K, N, COLS, DEPTH, ACROSS, HOW, ACT, PRECISION)
        total = add_term(total, term, expert, row, live, cols, inside, RANK, PRECISION)
        total = add_bias(total.T, bias, expert, cols, inside)
        if pre is not None:
            tl.store(pre + (row * N)[:, None] + cols[None, :], total, live[:, None] & inside[None, :])
        out, col = activate(total, ACT).to(DTYPE), span(col_tile, MADE)
        place = col
        if SHUFFLES:
            out = tl.where((col < WIDTH)[None, :], out, 0.0).to(DTYPE)
            if MADE < SPAN:
                place = place_of(col, SHUFFLES)
            else:
                out = shuffled(out, SHUFFLES)
        tl.store(c + (row * STORED)[:, None] + place[None, :], out, live[:, None] & (col < STORED)[None, :])


def _readable(a: Rows | Shuffled, b: Codes) -> Rows:
    """Contiguous, and shuffled if b needs that. Tokens that are still to be gathered are shuffled first."""
    if isinstance(a, Shuffled):
        return a.values
    values = source(a)[0]
    values = shuffle(values, FORMATS[b.format].planes).values if b.transposed else values.contiguous()
    return a._replace(tokens=values) if isinstance(a, Gathered) else values


def packed_rows(
    a: Rows | Shuffled,
    b: Codes,
    groups: Groups | None = None,
    bias: torch.Tensor | None = None,
    epilogue: Epilogue = IDENTITY,
    pre: torch.Tensor | None = None,
    term: LowRank | None = None,
    reader: Stack | None = None,
    experts: torch.Tensor | None = None,
) -> torch.Tensor | Shuffled:
    """As `ragged_rows`. With `experts`, each group's own, the rows are few, and a term's factor is read as it lies."""
    (G, K, N), M, target, a = b.shape, a.shape[0], current_target(), _readable(a, b)
    (values, order, top_k), width = source(a), N // (1 + epilogue.gated)
    shuffles = FORMATS[reader.format].planes if isinstance(reader, Codes) else 0
    if epilogue == IDENTITY and pre is not None:
        c, pre, shuffles = pre, None, 0
    else:
        c = values.new_empty(M, padded(width) if shuffles else width)
    result = Shuffled(c, shuffles, width) if shuffles else c
    if M == 0 or N == 0:
        return result
    if term is not None and experts is None:
        term = LowRank(term.rows, arranged(term.factor, values.dtype, rank_last=True))
    how = decoder_of(b, values.dtype, target, whole=not b.transposed)

    if groups is not None and experts is None and (rows := packed_on_hopper_rows(values, M, b, epilogue)):
        from anymoe.kernels.packed.hopper.gemm import packed_on_hopper

        packed_on_hopper(a, b, how, schedule(groups, M, rows), term, bias, pre, c, epilogue, shuffles)
        return result

    tile = packed_tile(values.dtype, M, b, bool(how.pairs))
    count, places = G if experts is None else experts.shape[0], (None, None, groups and groups.offsets, experts)
    if groups is not None and experts is None and 2 * M > SHORT * G:
        tiles = schedule(groups, M, max(tile.rows, SHORT))
        count, places = tiles.most, (tiles.table, tiles.total, None, None)
    weights, (low, rank) = (b.codes.view(torch.int16), b.scales, b.extra), term_of(term)
    launch(
        packed_rows_kernel, (count * cdiv(c.shape[1] * (1 + epilogue.gated), tile.cols),),
        values, order, weights, low, strided(bias), pre, c, *places, M, K, N, *tile.block, top_k, rank,
        not b.transposed, shuffles, how, epilogue, dot_precision(target, values.dtype),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return result


def packed_linear(x: torch.Tensor, weight: Codes) -> torch.Tensor:
    """`x @ weight[0].T`. One matrix soon has rows enough to pay for being decoded into memory."""
    if not weight.transposed and 0 < x.shape[0] <= 2 * SHORT:
        return packed_rows(x, weight.mT)  # type: ignore[return-value]
    return torch.mm(x, unpack(weight, x.dtype).flatten(0, 1).mT, out=x.new_empty(x.shape[0], weight.shape[1]))
