"""The products that make an adapter's few columns. Their time goes into reading the rows, so they gather them."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, cdiv, dot, next_power_of_2, span, strided
from anymoe.kernels.device import current_target, dot_precision
from anymoe.kernels.gemm.choose import narrow_tile
from anymoe.kernels.launch import launch
from anymoe.kernels.low_rank.factors import arranged
from anymoe.kernels.packed.order import place_of, shuffle
from anymoe.kernels.routing.schedule import schedule
from anymoe.operands import Groups, Rows, Shuffled, padded_rank, source, tile_height


@triton.jit(do_not_specialize_on_alignment=["table", "tiles"])
def narrow_rows_kernel(
    a, order, factor, c, table, tiles, scale, K, RANK: tl.constexpr, TOP_K: tl.constexpr, HEIGHT: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`c[rows of g] = scale * a[rows of g] @ factor[g]` for a factor [G,K,RANK]. A program takes ROWS of a tile."""
    nth, first = tl.program_id(0) // (HEIGHT // ROWS), tl.program_id(0) % (HEIGHT // ROWS) * ROWS
    entry, exists = table + at(nth, 3), nth < tl.load(tiles)
    group, start, count = tl.load(entry, exists, 0), tl.load(entry + 1, exists, 0), tl.load(entry + 2, exists, 0)
    lane, depth, rank = first + tl.arange(0, ROWS), tl.arange(0, DEPTH), span(tl.program_id(1), COLS)
    row, live = start.to(tl.int64) + lane, lane < count
    token = row if order is None else tl.load(order + row, live, other=0) // TOP_K
    rows = a[0] + at(token, a[1])[:, None] + at(depth, a[2])[None, :]
    weights = factor[0] + at(group, factor[1]) + at(depth, factor[2])[:, None] + at(rank, factor[3])[None, :]

    total = tl.zeros((ROWS, COLS), tl.float32)
    for k in range(0, tl.where(first < count, K, 0), DEPTH):
        left = tl.load(rows + at(k, a[2]), live[:, None] & (depth < K - k)[None, :], other=0.0)
        right = tl.load(weights + at(k, factor[2]), (depth < K - k)[:, None] & (rank < RANK)[None, :], other=0.0)
        total = dot(left, right, total, PRECISION)
    tl.store(c + (row * RANK)[:, None] + rank[None, :], total * scale, live[:, None] & (rank < RANK)[None, :])


def narrow_rows(a: Rows | Shuffled, factor: torch.Tensor, groups: Groups, scale: float) -> torch.Tensor:
    """[M,K] x [G,K,r] -> [M, r padded with zeros]. Rows past the last group are left unwritten."""
    (values, order, top_k), M, (G, _, rank) = source(a), a.shape[0], factor.shape
    c = values.new_empty(M, rank := padded_rank(rank))
    if c.numel() == 0:
        return c
    factor = arranged(factor.mT, values.dtype, rank_last=factor.stride(1) != 1 and not isinstance(a, Shuffled))
    if isinstance(a, Shuffled):
        factor = shuffle(factor.flatten(0, 1), a.planes).values.unflatten(0, (G, rank))
    tile, tiles = narrow_tile(values.dtype, rank), schedule(groups, M, tile_height(M, G))
    launch(
        narrow_rows_kernel, (tiles.most * (tiles.rows // tile.rows), cdiv(rank, tile.cols)),
        strided(values), order, strided(factor.mT), c, tiles.table, tiles.total, scale, values.shape[1], rank, top_k,
        tiles.rows, *tile.block, dot_precision(current_target(), c.dtype), num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return c


@triton.jit(do_not_specialize=["experts"])
def narrow_slots_kernel(
    a, ids, inverse, factor, c, scale, experts, K: tl.constexpr, RANK: tl.constexpr,
    SLOTS_PER_ROW: tl.constexpr, PLANES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One number a program, as in the kernels for one token. With `inverse`, a and c are sorted, and a shuffled."""
    slot, rank = tl.program_id(0), tl.program_id(1)
    expert = tl.load(ids + slot).to(tl.int64)
    row = slot if inverse is None else tl.load(inverse + slot)
    valid = (expert >= 0) & (expert < experts)
    total = tl.zeros((DEPTH,), tl.float32)
    for first in tl.static_range(0, K, DEPTH):
        k = first + tl.arange(0, DEPTH)
        inside, place = valid & (rank < RANK) & (k < K), k if inverse is None else place_of(k, PLANES)
        values = tl.load(a[0] + at(row // SLOTS_PER_ROW, a[1]) + at(place, a[2]), inside, other=0.0)
        weights = tl.load(factor[0] + at(expert, factor[1]) + at(k, factor[2]) + at(rank, factor[3]), inside, other=0.0)
        total += values.to(tl.float32) * weights.to(values.dtype).to(tl.float32)
    tl.store(c + at(row, tl.num_programs(1)) + rank, tl.sum(total) * scale, valid)


def narrow_slots(
    a: torch.Tensor | Shuffled, ids: torch.Tensor, factor: torch.Tensor, scale: float, inverse: torch.Tensor | None
) -> torch.Tensor:
    """`narrow_rows` for few slots: it reads only their experts' factors, as they lie. a has a row a slot or a token."""
    values, slots, (E, K, rank) = source(a)[0], ids.numel(), factor.shape
    c = values.new_empty(slots, padded_rank(rank))
    launch(
        narrow_slots_kernel, (slots, padded_rank(rank)),
        strided(values), ids, inverse, strided(factor), c, scale, E, K, rank,
        slots // a.shape[0], a.planes if isinstance(a, Shuffled) else 0, min(2048, next_power_of_2(K)),
    )  # fmt: skip
    return c
