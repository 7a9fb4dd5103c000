"""The routing that travels with each token to the ranks of its experts. m is min(k, ranks)."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, cdiv, next_power_of_2, span, strided
from anymoe.kernels.launch import launch
from anymoe.kernels.routing.spread import spread_kernel


@triton.jit(do_not_specialize=["tokens", "held", "ranks"])
def pack_routing_kernel(
    ids, weights, visits, routing, slots, tokens, held, ranks,
    TOP_K: tl.constexpr, M: tl.constexpr, BY_RANK: tl.constexpr, TOKENS: tl.constexpr, CHOICES: tl.constexpr,
):  # fmt: skip
    """A token's visits are listed by rank if there are no more ranks than choices, and else by first choice."""
    token, choice = span(tl.program_id(0), TOKENS)[:, None], tl.arange(0, CHOICES)[None, :]
    live = (token < tokens) & (choice < TOP_K)
    expert = tl.load(ids[0] + at(token, ids[1]) + at(choice, ids[2]), live, other=0).to(tl.int64)
    expert = tl.where(live & (expert >= 0) & (expert < at(held, ranks)), expert, -1).to(tl.int32)
    weight = tl.load(weights[0] + at(token, weights[1]) + at(choice, weights[2]), live).to(tl.float32)
    tl.store(routing + token * (2 * TOP_K) + choice, expert, live)
    tl.store(routing + token * (2 * TOP_K) + TOP_K + choice, weight.to(tl.int32, bitcast=True), live)

    owner = tl.where(expert >= 0, expert // held, -1)
    candidate = choice.broadcast_to(TOKENS, CHOICES) if BY_RANK else owner
    first = tl.min(tl.where(owner[:, None, :] == candidate[:, :, None], choice[:, None, :], CHOICES), 2)
    visited = first < CHOICES if BY_RANK else first == choice
    tl.store(visits + token * M + choice, tl.where(visited, candidate, -1), (token < tokens) & (choice < M))
    if slots is not None:
        for start in range(0, ranks, 16):
            rank = start + tl.arange(0, 16)
            count = tl.sum((owner.reshape(TOKENS * CHOICES)[:, None] == rank[None, :]).to(tl.int32), 0)
            tl.atomic_add(slots + rank, count.to(tl.int64), rank < ranks, sem="relaxed")


def pack_routing(
    ids: torch.Tensor, weights: torch.Tensor, held: int, ranks: int, slots: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """int32 [T,m], each rank that a token visits, once, and otherwise -1; and int32 [T,2k], its ids and fp32 weights.

    Each rank holds `held` experts. The slots that go to each rank are added to `slots`, int64 [ranks].
    """
    (T, top_k), choices = ids.shape, next_power_of_2(ids.shape[1])
    visits, routing = (ids.new_empty(T, width, dtype=torch.int32) for width in (min(top_k, ranks), 2 * top_k))
    block = max(1, min(128, 4096 // choices**2))
    launch(
        pack_routing_kernel, (cdiv(T, block),), strided(ids), strided(weights), visits, routing, slots, T, held, ranks,
        top_k, min(top_k, ranks), ranks <= top_k, block, choices,
    )  # fmt: skip
    return visits, routing


@triton.jit(do_not_specialize=["rows", "first", "ranks"])
def unpack_routing_kernel(
    routing, received, ids, weights, rows, first, ranks, TOP_K: tl.constexpr, BLOCK: tl.constexpr
):
    slot, arrived = span(tl.program_id(0), BLOCK), rows
    if received is not None:
        rank = tl.arange(0, 64)  # the most that the peer transport takes
        arrived = tl.minimum(tl.sum(tl.load(received + rank, rank < ranks, other=0)), rows)
    place, live, exists = routing + slot + slot // TOP_K * TOP_K, slot < at(arrived, TOP_K), slot < at(rows, TOP_K)
    tl.store(ids + slot, tl.load(place, live, other=-1) - first, exists)
    tl.store(weights + slot, tl.load(place + TOP_K, live, other=0).to(tl.float32, bitcast=True), exists)


def unpack_routing(
    routing: torch.Tensor, received: torch.Tensor | None, first: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids, counted from expert `first`, and the weights. Rows past the sum of `received` are skipped."""
    R, top_k = routing.shape[0], routing.shape[1] // 2
    ids, weights = routing.new_empty(R, top_k), routing.new_empty(R, top_k, dtype=torch.float32)
    ranks = 0 if received is None else len(received)
    launch(unpack_routing_kernel, (cdiv(R * top_k, 512),), routing, received, ids, weights, R, first, ranks, top_k, 512)
    return ids, weights


def scatter_rows(rows: torch.Tensor, places: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """`out[places] = rows`, for int32 places and a contiguous `out`."""
    count, width = rows.shape
    launch(spread_kernel, (cdiv(count, 8) * cdiv(width, 256),), strided(rows), places, out, count, width, 1, 8, 256)
    return out
