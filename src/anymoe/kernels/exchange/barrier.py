"""A barrier among ranks, on the device, that gives up after a time and names the rank that it waited for."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import next_power_of_2
from anymoe.kernels.exchange.buffers import MARK_BITS, MARKED, RANK_BITS, Buffers
from anymoe.kernels.exchange.signals import fence, nanoseconds, pause, post, read
from anymoe.kernels.launch import launch

_WAITING, _LATE, _GAVE_UP = tl.constexpr(1), tl.constexpr(1 << 61), tl.constexpr(1 << 62)
_MARK_BITS, _RANK_BITS, _MARKED = tl.constexpr(MARK_BITS), tl.constexpr(RANK_BITS), tl.constexpr(MARKED)
PATIENCE = 2 * 10**9  # nanoseconds between two looks at the board
_PATIENCE = tl.constexpr(PATIENCE)


@triton.jit
def words(address):
    return address.to(tl.pointer_type(tl.int64))


@triton.jit
def record(table, state, world, fault):
    """For later launches, and for the host, which reads its word without waiting for the device."""
    tl.store(state + 1, fault)
    tl.store(words(tl.load(table + world)), fault)


@triton.jit
def _wait(flags, step, lane, live, most):
    """0 once all flags have reached `step`. Or else a fault, plus `_LATE`, or `_GAVE_UP` if another rank found it."""
    start = nanoseconds()
    outcome = tl.full((), _WAITING, tl.int64)
    while outcome == _WAITING:
        seen = read(flags, live)
        # Each thread reads the clock for itself. Deciding through the reduction makes all leave the loop together.
        behind = tl.where(nanoseconds() - start > most, lane.to(tl.int64) + (_LATE + 1), _WAITING)
        news = tl.where(seen > _GAVE_UP, seen, 0)
        outcome = tl.max(tl.where(live, tl.where(seen < step, behind, news), 0))
        if outcome == _WAITING:
            pause(start)
    return outcome


@triton.jit
def _mark(rank, place):
    return ((place.to(tl.int64) << _RANK_BITS) & (_MARKED - 1)) + _MARKED + rank


@triton.jit
def _look(word, lane):
    """The same for all threads."""
    return tl.max(read(word + 0 * lane, lane == 0))


@triton.jit
def _ask(board, rank, place, late, lane):
    """Whether the board has a verdict. If the rank that is `late` waits too, then in another exchange, and for ever.

    Ranks that find one together overwrite each other's, so it is read again some seconds later.
    """
    post(board + 1 + lane, _mark(rank, place), lane == rank)
    theirs, earlier = _look(board + 1 + late, lane), _look(board, lane)
    post(board + lane, (_mark(rank, place) << _MARK_BITS) + theirs, (lane == 0) & (theirs != 0) & (earlier == 0))
    return (theirs != 0) | (earlier != 0)


@triton.jit
def wait_for_all(table, state, rank, world, timeout, place, LANES: tl.constexpr):
    """Returns 0 once every rank has come this far, or else the fault. With a `place`, a long wait goes on the board.

    A rank releases its count of meetings into its flag in every buffer, and acquires the flags in its own. What it
    wrote before, in this launch or an earlier one of its stream, is then visible to what the others read afterwards.
    """
    lane = tl.arange(0, LANES)
    live = lane < world
    step = tl.load(state) + 1
    posted = words(tl.load(table + lane, live, other=0)) + rank
    flags = words(tl.load(table + rank)) + lane
    fence(state, step)
    post(posted, step, live)
    if place is None:
        outcome = _wait(flags, step, lane, live, timeout)
    else:
        board, left = tl.load(state + 3), timeout.to(tl.int64)
        spell = tl.where(board != 0, tl.minimum(left, _PATIENCE), left)
        outcome = _wait(flags, step, lane, live, spell)
        while (outcome > _LATE) & (outcome < _GAVE_UP) & (left > spell):
            left -= spell
            decided = _ask(words(board), rank, place, outcome - (_LATE + 1), lane)
            # After a verdict it stays until the others have read it. Its next exchange could be the one they wait in.
            outcome = _wait(flags, step, lane, live, tl.where(decided, 2 * spell, tl.minimum(left, spell)))
            outcome = tl.where(decided, _look(words(board), lane), outcome)
            post(words(board) + 1 + lane, 0, lane == rank)
    fence(state, step)
    fault = outcome & (_LATE - 1)
    if fault != 0:  # tell the others whom to blame, or they would go on to blame this rank
        post(posted, fault + _GAVE_UP, live)
        record(table, state, world, fault)
    return fault


@triton.jit(do_not_specialize=["rank", "world", "timeout"])
def barrier_kernel(table, state, rank, world, timeout: tl.int64, LANES: tl.constexpr):
    if tl.load(state + 1) == 0:
        wait_for_all(table, state, rank, world, timeout, None, LANES)


@triton.jit(do_not_specialize=["rank", "place"])
def notice_kernel(table, rank, place, LANES: tl.constexpr):
    board, lane = words(tl.load(table)), tl.arange(0, LANES)
    post(board + 1 + lane, tl.where(place < 0, 0, _mark(rank, place)), lane == rank)
    tl.store(words(tl.load(table + 1)), _look(board, lane))


def notice(table: torch.Tensor, rank: int, place: int) -> None:
    """Marks where this rank's host waits or, with -1, that it does not; and fetches the verdict.

    `table` holds the addresses of the board and of the host's word for the verdict.
    """
    launch(notice_kernel, (1,), table, rank, place, 1 << RANK_BITS, num_warps=1)


def lanes(world: int, warps: int) -> int:
    """At least one for each thread, so that a reduction hears from all."""
    return max(64 * warps, next_power_of_2(world))


def barrier(buffers: Buffers) -> None:
    launch(
        barrier_kernel,
        (1,),
        buffers.table,
        buffers.state,
        buffers.rank,
        buffers.world,
        buffers.timeout_ns,
        lanes(buffers.world, 1),
        num_warps=1,
    )
