"""Cuts groups of rows into tiles on the device, so that the host never learns a group's size."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at


class Schedule(NamedTuple):
    """Groups of rows cut into tiles. The tensors are int32."""

    table: torch.Tensor  # [enough for any grouping, 3]: each tile's group, first row and row count
    offsets: torch.Tensor  # [G + 1]: where each group's tiles start, and where the last one's end
    total: torch.Tensor  # [1]: how many tiles there are
    rows: int  # the most that a tile holds


@triton.jit(do_not_specialize=["groups"])
def schedule_kernel(offsets, table, firsts, total, groups, ROWS: tl.constexpr, BLOCK: tl.constexpr):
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
        tl.store(total, first + tiles)


def schedule(offsets: torch.Tensor, rows: int, tile_rows: int) -> Schedule:
    """Tiles for groups that hold at most `rows` together."""
    groups = offsets.numel() - 1
    table, firsts, total = (offsets.new_empty(size) for size in ((rows // tile_rows + groups, 3), groups + 1, 1))
    schedule_kernel[(groups,)](offsets, table, firsts, total, groups, tile_rows, 256)
    return Schedule(table, firsts, total, tile_rows)
