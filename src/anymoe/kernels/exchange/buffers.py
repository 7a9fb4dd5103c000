"""The memory through which ranks reach each other, as the exchange's kernels see it.

Each rank owns a buffer that all can address. It starts with int64 words: a flag for each rank, then for each rank its
header's fields and its splits. Then come each rank's sketch, and the rows, tensor after tensor.

All of a group's exchanges share one board, where a rank that has waited long says so. Its int64 words are a verdict and
then a mark for each rank. A mark is a place and a rank, and a verdict is the marks of two ranks that wait apart.
"""

from typing import NamedTuple

import torch

from anymoe.kernels.addressing import cdiv

FIELDS = 6  # in a header
SKETCH = 64  # fp32 values that stand for tokens which all ranks must hold alike. Otherwise they are zero
MARK_BITS, RANK_BITS, MARKED = 30, 6, 1 << 29  # the last is set in every mark
# A fault: the headers do not allow the call. Less a rank: that rank's sketch differs from the first's. A positive fault
# is 1 + the rank that did not answer, or a verdict.
REFUSED = -1


class Buffers(NamedTuple):
    """One rank's view of the buffers.

    Attributes:
        table: int64 [world + 1], the address of each rank's buffer and of a word in which the host can see a fault.
            They are values in a tensor because Triton's launcher rejects symmetric memory's pointers on some GPUs.
        state: int64, the meetings so far, the fault, the rows now arriving, the board's address or 0, and then
            `sketch_in`. It is on the device so that the replays of a CUDA graph go on counting. A fault stays, and
            later launches neither wait nor send.
        routes: int64 [3, world, world]. For each source and destination: how many rows, where they start in the
            source's input, and where in the destination's result.
    """

    table: torch.Tensor
    state: torch.Tensor
    routes: torch.Tensor
    rank: int
    world: int
    max_rows: int
    timeout_ns: int


def make_buffers(table: torch.Tensor, rank: int, max_rows: int, timeout: float) -> Buffers:
    world, state = len(table) - 1, table.new_zeros(5 + SKETCH // 2)
    return Buffers(table, state, table.new_empty(3, world, world), rank, world, max_rows, int(timeout * 1e9))


def offset_of(world: int, max_rows: int, row_bytes: int) -> int:
    """Where a tensor starts in a buffer, after others that take `row_bytes` a row. Always a multiple of 128."""
    return 128 * (cdiv(8 * world * (1 + FIELDS + world + SKETCH // 2), 128) + cdiv(max_rows, 128) * row_bytes)


def headers_in(buffer: torch.Tensor, world: int) -> list[list[int]]:
    """Each rank's last header and splits, from a buffer of bytes."""
    return buffer[8 * world : 8 * world * (1 + FIELDS + world)].view(torch.int64).view(world, -1).tolist()


def sketch_in(state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of this rank's sketch, and of the relative distance by which another's may differ from the first rank's."""
    values = state[4:].view(torch.float32)
    return values[:SKETCH], values[SKETCH]


def marks_in(fault: int) -> list[tuple[int, int]]:
    """A verdict's two ranks, each with its place. Another fault has none."""
    marks = divmod(fault, 1 << MARK_BITS) if fault >= 1 << MARK_BITS else ()
    return sorted(divmod(mark - MARKED, 1 << RANK_BITS)[::-1] for mark in marks)
