"""Opens an exchange: every rank learns every rank's splits, judges them, and works out where its rows go."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import next_power_of_2
from anymoe.kernels.exchange.barrier import lanes, record, wait_for_all, words
from anymoe.kernels.exchange.buffers import FIELDS, REFUSED, SKETCH, Buffers
from anymoe.kernels.launch import launch

_FIELDS, _REFUSED, _SKETCH = tl.constexpr(FIELDS), tl.constexpr(REFUSED), tl.constexpr(SKETCH)


@triton.jit
def _sketches(buffer, world):
    return (buffer + 8 * world * (1 + _FIELDS + world)).to(tl.pointer_type(tl.float32))


@triton.jit
def _drifted(sketches, tolerance, peer, live, world):
    """The first rank whose sketch is too far from rank 0's, or `world`."""
    index = tl.arange(0, _SKETCH)
    first = tl.load(sketches + index, volatile=True)
    every = tl.load(sketches + (peer[:, None] * _SKETCH + index[None, :]), live[:, None], other=0, volatile=True)
    apart = every - first[None, :]
    far = tl.sum(apart * apart, 1) > tolerance * tolerance * tl.sum(first * first)
    return tl.min(tl.where(live & far, peer, world))


@triton.jit(
    do_not_specialize=["rank", "world", "timeout", "rows", "sendable", "receivable", "form", "complaint", "value"],
    do_not_specialize_on_alignment=["splits"],
)
def handshake_kernel(
    table, state, routes, splits, tag, rank, world, timeout: tl.int64,
    rows: tl.int64, sendable: tl.int64, receivable: tl.int64, form: tl.int64, complaint: tl.int64, value: tl.int64,
    RANKS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """One program. The headers are free to overwrite: all ranks read the last ones before the last call's barrier."""
    if tl.load(state + 1) == 0:
        peer = tl.arange(0, RANKS)
        live = peer < world
        pairs = live[:, None] & live[None, :]
        buffers = tl.load(table + peer, live, other=0)
        header = words(buffers) + (world + rank * (world + _FIELDS))
        tl.store(header, rows, live)
        tl.store(header + 1, sendable, live)
        tl.store(header + 2, receivable, live)
        tl.store(header + 3, form, live)
        tl.store(header + 4, complaint, live)
        place = value if tag is None else value + tl.load(tag)
        tl.store(header + 5, place, live)
        tl.store(header[:, None] + (peer + _FIELDS)[None, :], tl.load(splits + peer, live)[None, :], pairs)
        sketch, index = (state + 4).to(tl.pointer_type(tl.float32)), tl.arange(0, _SKETCH)[None, :]
        tl.store(_sketches(buffers, world)[:, None] + (rank * _SKETCH + index), tl.load(sketch + index), live[:, None])

        if wait_for_all(table, state, rank, world, timeout, place, LANES) == 0:
            theirs = words(tl.load(table + rank)) + (world + peer * (world + _FIELDS))
            counts = tl.load(theirs[:, None] + (peer + _FIELDS)[None, :], pairs, other=0, volatile=True)
            limit, received = tl.load(theirs + 1, live, other=0, volatile=True), tl.sum(counts, 0)
            wrong = (tl.sum(counts, 1) > limit) | (received > tl.load(theirs + 2, live, other=0, volatile=True))
            wrong |= (tl.min(counts, 1) < 0) | (tl.max(counts, 1) > limit)  # huge splits could wrap their sum
            wrong |= tl.load(theirs + 3, live, other=form, volatile=True) != form
            wrong |= tl.load(theirs + 4, live, other=0, volatile=True) != 0
            wrong |= tl.load(theirs + 5, live, other=place, volatile=True) != place
            drifted = _drifted(_sketches(tl.load(table + rank), world), tl.load(sketch + _SKETCH), peer, live, world)
            if tl.max(wrong.to(tl.int32)) != 0:
                record(table, state, world, _REFUSED)
            elif drifted < world:
                record(table, state, world, -drifted + _REFUSED)
            route = routes + (peer[:, None] * world + peer[None, :])
            tl.store(route, counts, pairs)
            tl.store(route + world * world, tl.cumsum(counts, 1) - counts, pairs)
            tl.store(route + 2 * world * world, tl.cumsum(counts, 0) - counts, pairs)
            tl.store(state + 2, tl.sum(tl.where(peer == rank, received, 0)))


def handshake(buffers: Buffers, splits: torch.Tensor, tag: torch.Tensor | None, header: Sequence[int]) -> None:
    """Fills `buffers.routes`, or records a fault. `splits` is int64 [world] and contiguous.

    `tag`, int64 [1], is added to the header's last field, which must then be the same on all ranks. So must
    the sketches be, within their tolerance.

    When it ends, every rank has finished its earlier exchanges, so the buffers are free.
    """
    ranks = next_power_of_2(buffers.world)
    warps = min(max(ranks * ranks // 256, 1), 16)
    launch(
        handshake_kernel, (1,),
        buffers.table, buffers.state, buffers.routes, splits, tag, buffers.rank, buffers.world, buffers.timeout_ns,
        *header, ranks, lanes(buffers.world, warps), num_warps=warps,
    )  # fmt: skip
