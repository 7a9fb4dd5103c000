"""Cuts groups of rows into tiles on the device, so that the host never learns a group's size."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.blocks import at


@triton.jit(do_not_specialize=["groups"])
def schedule_kernel(offsets, table, total, groups, ROWS: tl.constexpr, BLOCK: tl.constexpr):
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
    if group == groups - 1:
        tl.store(total, first + tiles)


def schedule(offsets: torch.Tensor, rows: int, tile_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A table of (group, first row, row count), long enough for any grouping of `rows`, and how much of it is used."""
    groups = offsets.numel() - 1
    table, total = offsets.new_empty(rows // tile_rows + groups, 3), offsets.new_empty(1)
    schedule_kernel[(groups,)](offsets, table, total, groups, tile_rows, 256)
    return table, total
