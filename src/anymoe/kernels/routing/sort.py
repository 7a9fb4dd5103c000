"""A stable counting sort of the slots (token, choice) by expert, which also cuts each expert's rows into tiles.

The slots are cut into parts. One launch counts each part's slots by expert, and a second places them.
"""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, cdiv
from anymoe.kernels.launch import launch
from anymoe.operands import Sorted, empty_sorted, tile_height

_CHUNK, _MOST_PARTS = 128, 256


@triton.jit
def _chunk(ids, start, length, slots, experts, CHUNK: tl.constexpr):
    """Some slots of this program's part, which of them exist, and their experts. Skipped slots have `experts`."""
    slot = at(tl.program_id(0), length) + start + tl.arange(0, CHUNK)
    expert = tl.load(ids + slot, slot < slots, other=0).to(tl.int64)
    return slot, slot < slots, tl.where((expert >= 0) & (expert < experts), expert, experts).to(tl.int32)


@triton.jit(do_not_specialize=["length", "slots", "experts"])
def count_kernel(ids, counts, length, slots, experts, CHUNK: tl.constexpr):
    """`counts[part, expert]`. Integer atomics give the same sums in any order."""
    mine, lane = counts + at(tl.program_id(0), experts), tl.arange(0, CHUNK)
    for first in range(0, experts, CHUNK):
        tl.store(mine + first + lane, 0, lane < experts - first)
    tl.debug_barrier()
    for start in range(0, length, CHUNK):
        _, live, key = _chunk(ids, start, length, slots, experts, CHUNK)
        tl.atomic_add(mine + key, 1, live & (key < experts), sem="relaxed")


@triton.jit
def _find_starts(counts, cursor, offsets, tiles, experts, height, CHUNK: tl.constexpr):
    """Where each expert's rows and tiles start, which every program writes alike, and where this part's rows do.

    Returns the number of rows, how many of them are from earlier parts, and the number of tiles.
    """
    rows, earlier, tile = tl.zeros((), tl.int64), tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    for first in range(0, experts, CHUNK):
        key = first + tl.arange(0, CHUNK).to(tl.int64)
        everyone, before = tl.zeros((32, CHUNK), tl.int32), tl.zeros((32, CHUNK), tl.int32)
        for top in range(0, tl.num_programs(0), 32):
            part = top + tl.arange(0, 32)[:, None]
            inside = (part < tl.num_programs(0)) & (key < experts)[None, :]
            block = tl.load(counts + at(part, experts) + key[None, :], inside, other=0)
            everyone, before = everyone + block, before + tl.where(part < tl.program_id(0), block, 0)
        count, ahead = tl.sum(everyone, 0), tl.sum(before, 0)
        start, tile_count = rows + tl.cumsum(count, 0) - count, tl.cdiv(count, height)
        tl.store(offsets + key, start, key < experts)
        tl.store(cursor + key, start + ahead, key < experts)
        tl.store(tiles + key, tile + tl.cumsum(tile_count, 0) - tile_count, key < experts)
        rows, earlier, tile = rows + tl.sum(count), earlier + tl.sum(ahead), tile + tl.sum(tile_count)
    tl.store(offsets + experts, rows)
    tl.store(tiles + experts, tile)
    return rows, earlier, tile


@triton.jit(do_not_specialize=["length", "slots", "rows", "experts", "height", "size"])
def sort_kernel(
    ids, counts, cursors, order, inverse, offsets, tiles, length, slots, rows, experts, height, size,
    CHUNK: tl.constexpr,
):  # fmt: skip
    """Comparing all pairs in a chunk ranks its slots, at the same cost for any number of experts."""
    cursor, lane = cursors + at(tl.program_id(0), experts), tl.arange(0, CHUNK)
    used, earlier, total = _find_starts(counts, cursor, offsets, tiles, experts, height, CHUNK)
    for spare in range(experts + 1 + 3 * total + at(tl.program_id(0), CHUNK), size, at(tl.num_programs(0), CHUNK)):
        tl.store(tiles + spare + lane, 0, spare + lane < size)  # the table has room for any grouping
    skipped = used + at(tl.program_id(0), length) - earlier  # the row of this part's next skipped slot
    for start in range(0, length, CHUNK):
        slot, live, key = _chunk(ids, start, length, slots, experts, CHUNK)
        valid = live & (key < experts)
        # One sum counts the slots with the same key, and the earlier ones among them. Axis 0 stays in a thread.
        same = tl.where(live, key, -1)[:, None] == key[None, :]
        both = tl.sum(tl.where(same, tl.where(lane[:, None] < lane[None, :], CHUNK + 1, CHUNK), 0), 0)
        count, rank = both // CHUNK, both % CHUNK

        tl.debug_barrier()  # other threads have moved the cursors
        row = tl.where(valid, tl.load(cursor + key, valid, other=0).to(tl.int64), skipped) + rank
        top, end = tl.load(offsets + key, valid, other=0), tl.load(offsets + 1 + key, valid, other=0)
        tile = tl.load(tiles + key, valid, other=0) + (row - top) // height
        tl.debug_barrier()
        tl.store(cursor + key, row + count, valid & (rank == 0))
        skipped += tl.sum((key == experts).to(tl.int32))
        tl.store(order + row, slot, live & (row < rows))
        tl.store(inverse + slot, tl.where(valid, row, -1), live)

        entry, leads = tiles + experts + 1 + tile * 3, valid & ((row - top) % height == 0)
        tl.store(entry, key, leads)
        tl.store(entry + 1, row, leads)
        tl.store(entry + 2, tl.minimum(end - row, height), leads)


def sort(ids: torch.Tensor, experts: int, rows: int | None = None) -> Sorted:
    """For ids [T,k]. There are T*k rows, or `rows` if the caller knows that the rest would be skipped ones."""
    ids, slots, result = ids.contiguous(), ids.numel(), empty_sorted(ids, experts, rows)
    length, rows = _CHUNK * max(1, cdiv(slots, _CHUNK * _MOST_PARTS)), result.order.shape[0]
    parts = max(1, cdiv(slots, length))
    counts, cursors = (ids.new_empty(parts, experts, dtype=torch.int32) for _ in range(2))
    launch(count_kernel, (parts,), ids, counts, length, slots, experts, _CHUNK)
    height, size = tile_height(rows, experts), result.tiles.shape[0]
    launch(sort_kernel, (parts,), ids, counts, cursors, *result, length, slots, rows, experts, height, size, _CHUNK)
    return result
