"""A barrier among ranks, on the device, that gives up after a time and names the rank that it waited for."""

import time

import triton
import triton.language as tl
from triton.language.target_info import current_target, is_hip

from anymoe.kernels.addressing import next_power_of_2
from anymoe.kernels.exchange.buffers import MARK_BITS, MARKED, RANK_BITS, Buffers
from anymoe.kernels.launch import launch

_WAITING, _LATE, _GAVE_UP = tl.constexpr(1), tl.constexpr(1 << 61), tl.constexpr(1 << 62)
_MARK_BITS, _RANK_BITS, _MARKED = tl.constexpr(MARK_BITS), tl.constexpr(RANK_BITS), tl.constexpr(MARKED)
_PATIENCE = tl.constexpr(2 * 10**9)  # nanoseconds between two looks at the board

if triton.knobs.runtime.interpret:  # which runs no assembly, and would spin on a core that another rank needs

    def _nanoseconds():
        return time.time_ns()

    def _write_back():
        pass

    def _pause(start):
        time.sleep(min(0.005 + (time.time_ns() - start.handle.data.item()) / 1e9, 0.1))

else:

    @triton.constexpr_function
    def _is_amd(family: str) -> bool:
        return is_hip() and current_target().arch.startswith(family)

    @triton.jit
    def _nanoseconds():
        """AMD's clock ticks at 100 MHz, or on gfx90a at 25. On CDNA, Triton's own read waits on the wrong counter."""
        if _is_amd("gfx9"):
            ticks = tl.inline_asm_elementwise("s_memrealtime $0\ns_waitcnt lgkmcnt(0)", "=s", [], tl.int64, False, 1)
            now = (ticks & (2**56 - 1)) * (40 if _is_amd("gfx90a") else 10)
        elif is_hip():
            now = tl.extra.hip.memrealtime() * 10
        else:
            now = tl.extra.cuda.globaltimer()
        return now

    @triton.jit
    def _write_back():
        """On CDNA, Triton 3.6 lets a release's flag overtake the cache's write-back (llvm-project#178316)."""
        if _is_amd("gfx90a") or _is_amd("gfx94") or _is_amd("gfx95"):
            ASM: tl.constexpr = "buffer_wbl2" if _is_amd("gfx90a") else "buffer_wbl2 sc0 sc1"
            tl.inline_asm_elementwise(ASM + "\ns_waitcnt vmcnt(0)\ns_mov_b32 $0, 0", "=s", [], tl.int32, False, 1)

    @triton.jit
    def _pause(start):
        pass


@triton.jit
def words(address):
    return address.to(tl.pointer_type(tl.int64))


@triton.jit
def record(table, state, world, fault):
    """For later launches, and for the host, which reads its word without waiting for the device."""
    tl.store(state + 1, fault)
    tl.store(words(tl.load(table + world)), fault)


@triton.jit
def _wait(flags, step, lane, live, nanoseconds):
    """0 once all flags have reached `step`. Or else a fault, plus `_LATE`, or `_GAVE_UP` if another rank found it."""
    start = _nanoseconds()
    outcome = tl.full((), _WAITING, tl.int64)
    while outcome == _WAITING:
        seen = tl.atomic_add(flags, 0, live, sem="acquire", scope="sys")
        # Each thread reads the clock for itself. Deciding through the reduction makes all leave the loop together.
        behind = tl.where(_nanoseconds() - start > nanoseconds, lane.to(tl.int64) + (_LATE + 1), _WAITING)
        news = tl.where(seen > _GAVE_UP, seen, 0)
        outcome = tl.max(tl.where(live, tl.where(seen < step, behind, news), 0))
        if outcome == _WAITING:
            _pause(start)
    return outcome


@triton.jit
def _ask(board, rank, place, late):
    """The board's verdict, or 0. If the rank that is `late` waits too, then in another exchange, and for ever."""
    mark = ((place.to(tl.int64) << _RANK_BITS) & (_MARKED - 1)) + _MARKED + rank
    tl.atomic_xchg(board + 1 + rank, mark, scope="sys")
    theirs = tl.atomic_add(board + 1 + late, 0, scope="sys")
    found = tl.where(theirs != 0, (mark << _MARK_BITS) + theirs, 0)
    earlier = tl.atomic_cas(board, tl.full((), 0, tl.int64), found, scope="sys")
    return tl.where(earlier != 0, earlier, found)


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
    tl.debug_barrier()  # the releasing threads answer for the stores of all
    tl.store(state, step)
    _write_back()
    tl.atomic_xchg(posted, step, live, sem="release", scope="sys")
    if place is None:
        outcome = _wait(flags, step, lane, live, timeout)
    else:
        board, left = tl.load(state + 3), timeout.to(tl.int64)
        spell = tl.where(board != 0, tl.minimum(left, _PATIENCE), left)
        outcome = _wait(flags, step, lane, live, spell)
        while (outcome > _LATE) & (outcome < _GAVE_UP) & (left > spell):
            left -= spell
            verdict = _ask(words(board), rank, place, outcome - (_LATE + 1))
            # After a verdict it stays until the others have read it. Its next exchange could be the one they wait in.
            outcome = _wait(flags, step, lane, live, tl.where(verdict != 0, 2 * spell, tl.minimum(left, spell)))
            outcome = tl.where(verdict != 0, verdict, outcome)
            tl.atomic_xchg(words(board) + 1 + rank, 0, scope="sys")
    tl.debug_barrier()
    fault = outcome & (_LATE - 1)
    if fault != 0:  # tell the others whom to blame, or they would go on to blame this rank
        tl.atomic_xchg(posted, fault + _GAVE_UP, live, sem="release", scope="sys")
        record(table, state, world, fault)
    return fault


@triton.jit(do_not_specialize=["rank", "world", "timeout"])
def barrier_kernel(table, state, rank, world, timeout: tl.int64, LANES: tl.constexpr):
    if tl.load(state + 1) == 0:
        wait_for_all(table, state, rank, world, timeout, None, LANES)


def lanes(world: int, warps: int) -> int:
    """At least one for each thread, so that no thread repeats another's atomic."""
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
