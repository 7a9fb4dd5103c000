"""Cuts groups of rows into tiles on the device, so that the host never learns a group's size."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, strided
from anymoe.kernels.launch import launch
from anymoe.operands import Groups, tile_height


class Schedule(NamedTuple):
    """Groups of rows cut into tiles. The tensors are int32."""

    table: torch.Tensor  # for any grouping, each tile's group, first row and row count
    offsets: torch.Tensor  # [G + 1]: where each group's tiles start, and where the last one's end
    total: torch.Tensor  # [1]: how many tiles there are
    most: int  # tiles that there can be
    rows: int  # the most that a tile holds


@triton.jit(do_not_specialize=["groups"], do_not_specialize_on_alignment=["table"])
def schedule_kernel(offsets, table, firsts, groups, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """One program a group: count the tiles of the groups before it, then write its own."""
    group = tl.program_id(0)
    before = tl.zeros((BLOCK,), tl.int64)
    for block in range(0, group, BLOCK):
        other = block + tl.arange(0, BLOCK)
        ends = tl.load(offsets + other + 1, other < group, other=0).to(tl.int64)
        before += tl.cdiv(ends - tl.load(offsets + other, other < group, other=0), ROWS)
    first = tl.sum(before)

    start, end = tl.load(offsets + group).to(tl.int64), tl.load(offsets + group + 1).to(tl.int64)
    tiles = tl.cdiv(end - start, ROWS)
    for block in range(0, tiles, BLOCK):
        tile = block + tl.arange(0, BLOCK)
        entry, row = table + at(first + tile, 3), start + at(tile, ROWS)
        tl.store(entry, group, tile < tiles)
        tl.store(entry + 1, row, tile < tiles)
        tl.store(entry + 2, tl.minimum(end - row, ROWS), tile < tiles)
    tl.store(firsts + group, first)
    if group == groups - 1:
        tl.store(firsts + groups, first + tiles)


def schedule(groups: Groups, rows: int, tile_rows: int) -> Schedule:
    """Tiles for groups that hold at most `rows` together: the sort's, if it has made them of that height."""
    (offsets, tiles), G = groups, groups.offsets.shape[0] - 1
    most = rows // tile_rows + G
    if tiles is None or tile_rows != tile_height(rows, G):
        tiles = offsets.new_empty(G + 1 + 3 * most)
        launch(schedule_kernel, (G,), offsets, tiles.narrow(0, G + 1, 3 * most), tiles, G, tile_rows, 256)
    return Schedule(tiles.narrow(0, G + 1, 3 * most), tiles.narrow(0, 0, G + 1), tiles.narrow(0, G, 1), most, tile_rows)


@triton.jit
def group_of(offsets, groups, row):
    """The group of each of some rows: how many groups end at or before it."""
    lane, found = tl.arange(0, 32)[:, None], tl.zeros(row.shape, tl.int32)
    for first in range(0, groups, 32):
        ends = tl.load(offsets + 1 + first + lane, lane < groups - first, other=2**31 - 1)
        found += tl.sum((ends <= row[None, :]).to(tl.int32), 0)
    return found


@triton.jit(do_not_specialize=["rows"])
def offsets_kernel(ends, offsets, rows, BLOCK: tl.constexpr):
    """One program an offset: the largest of the ends before it, kept within the rows."""
    group, largest = tl.program_id(0), tl.zeros((BLOCK,), tl.int64)
    for block in range(0, group, BLOCK):
        other = block + tl.arange(0, BLOCK)
        largest = tl.maximum(largest, tl.load(ends[0] + at(other, ends[1]), other < group, other=0).to(tl.int64))
    tl.store(offsets + group, tl.minimum(tl.max(largest), rows))


def groups_from_ends(ends: torch.Tensor, rows: int) -> Groups:
    """Reading bad ends would stall the host, so each is clamped between the one before it and `rows`."""
    offsets = ends.new_empty(len(ends) + 1, dtype=torch.int32)
    launch(offsets_kernel, (len(offsets),), strided(ends), offsets, rows, 256)
    return Groups(offsets)
