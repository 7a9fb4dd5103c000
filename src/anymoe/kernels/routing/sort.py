"""A stable counting sort of the slots (token, choice) by expert."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, cdiv, span

_CHUNK = 128


@triton.jit(do_not_specialize=["slots", "experts"])
def sort_kernel(ids, table, order, inverse, slots, experts, CHUNK: tl.constexpr, PLACE: tl.constexpr):
    """Runs twice over chunks of slots, around a prefix sum of `table`, which is [1 + (experts + 1) * chunks].

    The first pass counts each chunk's slots by expert. The prefix sum turns that into the row at which they start, and
    the second pass places them. Comparing all pairs in a chunk costs the same for any number of experts.
    """
    chunk, lane = tl.program_id(0), tl.arange(0, CHUNK)
    slot = span(chunk, CHUNK)
    live = slot < slots
    expert = tl.load(ids + slot, live, other=0).to(tl.int64)
    valid = (expert >= 0) & (expert < experts)
    key = tl.where(valid, expert, experts).to(tl.int32)  # skipped slots sort last
    # One sum counts the slots with the same key, and those of them that come earlier. Down axis 0 it stays in a thread.
    same = tl.where(live, key, -1)[:, None] == key[None, :]
    both = tl.sum(tl.where(same, tl.where(lane[:, None] < lane[None, :], CHUNK + 1, CHUNK), 0), 0)
    count, rank = both // CHUNK, both % CHUNK
    entry = table + at(key, tl.num_programs(0)) + chunk
    if PLACE:
        row = tl.load(entry, live, other=0).to(tl.int64) + rank
        tl.store(order + row, slot, live)
        tl.store(inverse + slot, tl.where(valid, row, -1), live)
    else:
        tl.store(entry + 1, count, live & (rank == 0))


def sort(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The fields of `anymoe.ops.experts.steps.Plan` for ids [T,k]."""
    ids, slots = ids.contiguous(), ids.numel()
    chunks = max(1, cdiv(slots, _CHUNK))
    order, inverse = ids.new_empty(slots, dtype=torch.int32), ids.new_empty(ids.shape, dtype=torch.int32)
    counts = order.new_zeros(1 + (experts + 1) * chunks)
    sort_kernel[(chunks,)](ids, counts, order, inverse, slots, experts, _CHUNK, False)
    starts = counts.cumsum(0, dtype=torch.int32)
    sort_kernel[(chunks,)](ids, starts, order, inverse, slots, experts, _CHUNK, True)
    return order, inverse, starts[:-1:chunks].clone(memory_format=torch.contiguous_format)
