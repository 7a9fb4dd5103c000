"""Copies an exchange's rows into the buffers, or out of them."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, cdiv
from anymoe.kernels.device import current_target
from anymoe.kernels.exchange.buffers import Buffers, offset_of
from anymoe.kernels.launch import launch

_UNITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_BLOCK, _WARPS, _WAVES = 4096, 8, 16


@triton.jit
def _copy(source, target, size, program, programs, BLOCK: tl.constexpr):
    for start in range(at(program, BLOCK), size, at(programs, BLOCK)):
        index = start + tl.arange(0, BLOCK)
        tl.store(target + index, tl.load(source + index, index < size), index < size)


@triton.jit(do_not_specialize=["rank", "world", "own", "reverse", "fills"])
def copy_rows_kernel(
    inputs, results, out_splits, offsets, table, state, routes, rank, world, own, reverse, fills: tl.int64,
    WIDTHS: tl.constexpr, RECEIVE: tl.constexpr, ZERO: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The rows between two ranks are one run of memory. Neighbouring programs serve different ranks, to load all links.

    Rows wait in the receiver's buffer, at their place in its result. In `reverse` they wait in the sender's, at their
    place in its input: so whatever fitted on the way out fits on the way back. Those for rank `own` skip the buffer.
    """
    peer = (tl.program_id(0) + rank) % world
    if not RECEIVE and peer == own:
        return
    program, programs = tl.program_id(0) // world, tl.num_programs(0) // world
    sender, receiver = (peer, rank) if RECEIVE else (rank, peer)
    place, sound = routes + (sender * world + receiver), tl.load(state + 1) == 0
    count = tl.where(sound, tl.load(place), 0)
    first, last = tl.load(place + world * world), tl.load(place + 2 * world * world)
    buffer, row = tl.load(table + tl.where(reverse != 0, sender, receiver)), tl.where(reverse != 0, first, last)
    for i in tl.static_range(len(WIDTHS)):
        waiting = tl.multiple_of((buffer + offsets[i]).to(inputs[i].dtype), 16) + at(row, WIDTHS[i])
        size = at(count, WIDTHS[i])
        if not RECEIVE:
            _copy(inputs[i] + at(first, WIDTHS[i]), waiting, size, program, programs, BLOCK)
        elif peer != own:
            _copy(waiting, results[i] + at(last, WIDTHS[i]), size, program, programs, BLOCK)
        else:
            _copy(inputs[i] + at(first, WIDTHS[i]), results[i] + at(last, WIDTHS[i]), size, program, programs, BLOCK)
    if RECEIVE:
        tl.store(out_splits + peer, count, program == 0)
        if ZERO or not sound:  # after a fault every byte is 0xFF: NaN, or -1
            arrived = tl.where(sound, tl.load(state + 2), 0)
            for i in tl.static_range(len(WIDTHS)):
                end = at(fills, WIDTHS[i])
                for start in range(
                    at(arrived, WIDTHS[i]) + at(tl.program_id(0), BLOCK), end, at(programs * world, BLOCK)
                ):
                    index = start + tl.arange(0, BLOCK)
                    tl.store(results[i] + index, tl.where(sound, 0, -1), index < end)


def _flat(tensor: torch.Tensor, unit: int) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).view(_UNITS[unit])


def copy_rows(
    buffers: Buffers,
    inputs: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
    out_splits: torch.Tensor,
    *,
    receive: bool,
    reverse: bool,
    zero: bool,
    own: int,
) -> None:
    """One leg of the journey in `buffers.routes`, for contiguous tensors [rows, ...]. `zero` clears the results' tails.

    Widths are compile-time constants, which lets Triton prove 16-byte accesses for rows of any multiple of 16 bytes.
    """
    sizes = [int(math.prod(tensor.shape[1:])) * tensor.itemsize for tensor in inputs]
    units = [math.gcd(4, size, t.data_ptr()) for size, t in zip(sizes, inputs, strict=True)]
    widths = tuple(size // unit for size, unit in zip(sizes, units, strict=True))
    offsets = tuple(offset_of(buffers.world, buffers.max_rows, sum(sizes[:place])) for place in range(len(sizes)))
    rows = results[0].shape[0]
    enough = cdiv((rows if receive else inputs[0].shape[0]) * max(widths), _BLOCK)
    programs = max(1, min(enough, current_target().processors * max(1, _WAVES // buffers.world)))
    launch(
        copy_rows_kernel, (programs * buffers.world,),
        tuple(map(_flat, inputs, units)), tuple(map(_flat, results, units)), out_splits, offsets,
        buffers.table, buffers.state, buffers.routes, buffers.rank, buffers.world, own, int(reverse), rows,
        tuple(map(tl.constexpr, widths)), receive, zero and receive, _BLOCK, num_warps=_WARPS,
    )  # fmt: skip
