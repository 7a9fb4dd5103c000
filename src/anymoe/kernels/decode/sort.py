"""Sorts a few slots and copies their tokens in one launch, for decoding with packed weights."""

from typing import Any

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, cdiv, span, strided
from anymoe.kernels.decode.few_tokens import MOST_SLOTS
from anymoe.kernels.launch import launch
from anymoe.kernels.packed.order import SPAN, padded, shuffled
from anymoe.operands import Shuffled

_COLS = 2048


@triton.jit(do_not_specialize=["slots", "count"])
def few_sort_kernel(
    x, ids, rows, inverse, offsets, experts, slots, count, width,
    TOP_K: tl.constexpr, PLANES: tl.constexpr, SLOTS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """One program a slot and block of columns. It counts the slots that sort before its own, which gives its row.

    The groups are the `count` experts or, when there are fewer of those, the rows: an expert's first row then stands
    for all of them, and its others are empty groups.
    """
    slot, other = tl.program_id(0), tl.arange(0, SLOTS)
    col = span(tl.program_id(1), COLS)
    token = tl.load(x[0] + at(slot // TOP_K, x[1]) + at(col, x[2]), col < width, other=0.0)
    keys = tl.load(ids + other, other < slots).to(tl.int64)
    keys = tl.where(other < slots, tl.where((keys >= 0) & (keys < count), keys, count), count + 1).to(tl.int32)
    key = tl.sum(tl.where(other == slot, keys, 0))
    before, same = tl.sum((keys < key).to(tl.int32)), tl.sum((keys == key).to(tl.int32))
    row = before + tl.sum(((keys == key) & (other < slot)).to(tl.int32))

    stored = tl.cdiv(width, SPAN) * SPAN
    tl.store(rows + at(row, stored) + col[None, :], shuffled(token[None, :], PLANES), col[None, :] < stored)

    by_row, first = slots < count, tl.program_id(1) == 0
    group, groups = tl.where(by_row, row, slot), tl.minimum(slots, count)
    start = tl.where((row == before) | (key == count), before, before + same)
    tl.store(inverse + slot, tl.where(key < count, row, -1), first)
    tl.store(offsets + group, tl.where(by_row, start, tl.sum((keys < slot).to(tl.int32))), first & (group < groups))
    tl.store(experts + group, tl.where(by_row, key, slot), first & (group < groups))
    tl.store(offsets + groups, tl.sum((keys < count).to(tl.int32)), first & (slot == 0))


def few_sort(x: torch.Tensor, ids: torch.Tensor, count: int, planes: int) -> tuple[Any, ...]:
    """The tokens as `Shuffled` rows, each slot's row or -1, where each group's rows start, and each group's expert."""
    slots, H = ids.numel(), x.shape[1]
    groups = min(slots, count)
    rows = x.new_empty(slots, padded(H))
    inverse, offsets, experts = (ids.new_empty(size, dtype=torch.int32) for size in (ids.shape, groups + 1, groups))
    launch(
        few_sort_kernel, (slots, cdiv(H, _COLS)),
        strided(x), ids.contiguous(), rows, inverse, offsets, experts, slots, count, H,
        ids.shape[1], planes, MOST_SLOTS, _COLS,
    )  # fmt: skip
    return Shuffled(rows, planes, H), inverse, offsets, experts
