"""The experts' forward pass for a few tokens, as in decoding: three launches, no sort and no copy of the rows."""

import torch
import triton
import triton.language as tl

from anymoe.activation import IDENTITY, Epilogue
from anymoe.formats.projection import Projection
from anymoe.kernels.activation import activate, add_bias, tile_columns
from anymoe.kernels.addressing import at, cdiv, dot, span, strided
from anymoe.kernels.device import current_target, dot_precision
from anymoe.kernels.launch import launch
from anymoe.kernels.low_rank.narrow import narrow_slots
from anymoe.kernels.low_rank.term import add_term, term_of
from anymoe.kernels.routing.combine import combine_unsorted
from anymoe.kernels.tiles import Tile
from anymoe.operands import LowRank

MOST_SLOTS = 512


@triton.jit(do_not_specialize=["slots", "experts"])
def few_tokens_kernel(
    a, b, term, bias, c, ids, slots, experts, K, N,
    SLOTS_PER_ROW: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    RANK: tl.constexpr, ACT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`c[s] = activation(a[s // SLOTS_PER_ROW] @ b[e] + term + bias[e])` for each slot s with a valid `e = ids[s]`.

    The time goes into reading b. A program streams some columns of one expert once for all of that expert's slots,
    which it finds by scanning the ids. The weights are the dot's left operand, since only the right one can be narrow.
    """
    col_tile, candidate = tl.program_id(0), tl.program_id(1)
    slot = tl.arange(0, SLOTS)
    chosen = tl.where(slot < slots, tl.load(ids + slot, slot < slots).to(tl.int64), -1)
    # A candidate is an expert or, when there are fewer of those, a slot; the first slot that names an expert works for
    # it. An `if` here would hide the weights' alignment from Triton 3.6, and with it all pipelining.
    by_slot = slots < experts
    expert = tl.where(by_slot, tl.load(ids + candidate).to(tl.int64), candidate)
    mine = (chosen == expert) & (expert >= 0) & (expert < experts)
    works = ~by_slot | (tl.min(tl.where(mine, slot, SLOTS)) == candidate)
    count = tl.where(works, tl.sum(mine.to(tl.int32)), 0)

    cols, inside = tile_columns(col_tile, N, COLS, ACT)
    depth = tl.arange(0, DEPTH)
    for first in range(0, count, ROWS):
        nth = first + tl.arange(0, ROWS)
        found = tl.sum((tl.cumsum(mine.to(tl.int32), 0)[None, :] <= nth[:, None]).to(tl.int32), 1)  # the nth slot
        live = nth < count
        weights = b[0] + at(expert, b[1]) + at(cols, b[3])[:, None] + at(depth, b[2])[None, :]
        rows = a[0] + at(found // SLOTS_PER_ROW, a[1])[None, :] + at(depth, a[2])[:, None]

        total = tl.zeros((COLS, ROWS), tl.float32)
        for k in range(0, K, DEPTH):
            left = tl.load(weights + at(k, b[2]), inside[:, None] & (depth < K - k)[None, :], other=0.0)
            right = tl.load(rows + at(k, a[2]), live[None, :] & (depth < K - k)[:, None], other=0.0)
            total = dot(left, right, total, PRECISION)

        total = add_term(total, term, expert, found, live, cols, inside, RANK, PRECISION)
        out = activate(add_bias(total.T, bias, expert, cols, inside), ACT, c.dtype.element_ty)
        width, out_cols = N // 2 if ACT.gated else N, span(col_tile, out.shape[1])
        tl.store(c + at(found, width)[:, None] + out_cols[None, :], out, live[:, None] & (out_cols < width)[None, :])


def slots_term(
    a: torch.Tensor, ids: torch.Tensor, projection: Projection, inverse: torch.Tensor | None = None
) -> LowRank | None:
    """The share of the projection's adapter, if it has one."""
    if projection.a is None or projection.b is None or projection.a.numel() == 0:
        return None
    return LowRank(narrow_slots(a, ids, projection.a.mT, projection.scale, inverse), projection.b.mT)


def _project(
    tile: Tile, a: torch.Tensor, ids: torch.Tensor, projection: Projection, epilogue: Epilogue
) -> torch.Tensor:
    b, (term, rank) = projection.weight.mT, term_of(slots_term(a, ids, projection))
    (E, K, N), slots = b.shape, ids.numel()
    c = a.new_empty(slots, N // (1 + epilogue.gated))
    target = current_target()
    launch(
        few_tokens_kernel, (cdiv(N, tile.cols), min(slots, E)),
        strided(a), strided(b), term, strided(projection.bias), c, ids, slots, E, K, N, slots // a.shape[0],
        128 if slots <= 128 else MOST_SLOTS, *tile.block, rank, epilogue, dot_precision(target, a.dtype),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return c


def few_tokens(
    first: Tile,
    second: Tile,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    gate_up: Projection,
    down: Projection,
    epilogue: Epilogue,
) -> torch.Tensor:
    """The whole of `anymoe.experts`, forward only."""
    ids = ids.contiguous()
    activated = _project(first, x, ids, gate_up, epilogue)
    rows = _project(second, activated, ids, down, IDENTITY)
    return combine_unsorted(rows, ids, len(down.weight), weights)
