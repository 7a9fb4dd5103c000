"""The memory through which ranks reach each other, as the exchange's kernels see it.

Each rank owns a buffer that all can address. It starts with int64 words: a flag for each rank, then for each rank its
header's fields and its splits. The rows follow, tensor after tensor.
"""

from typing import NamedTuple

import torch

from anymoe.kernels.addressing import cdiv

FIELDS = 6  # in a header
REFUSED = -1  # a fault: the headers do not allow the call. A positive fault is 1 + the rank that did not answer.


class Buffers(NamedTuple):
    """One rank's view of the buffers.

    Attributes:
        table: int64 [world + 1], the address of each rank's buffer and of a word in which the host can see a fault.
            They are values in a tensor because Triton's launcher rejects symmetric memory's pointers on some GPUs.
        state: int64 [3], the meetings so far, the fault, and the rows now arriving. It is on the device so that the
            replays of a CUDA graph go on counting. A fault stays, and later launches neither wait nor send.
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
    world = len(table) - 1
    return Buffers(
        table, table.new_zeros(3), table.new_empty(3, world, world), rank, world, max_rows, int(timeout * 1e9)
    )


def offset_of(world: int, max_rows: int, row_bytes: int) -> int:
    """Where a tensor starts in a buffer, after others that take `row_bytes` a row. Always a multiple of 128."""
    return 128 * (cdiv(8 * world * (1 + FIELDS + world), 128) + cdiv(max_rows, 128) * row_bytes)


def headers_in(buffer: torch.Tensor, world: int) -> list[list[int]]:
    """Each rank's last header and splits, from a buffer of bytes."""
    return buffer[8 * world : 8 * world * (1 + FIELDS + world)].view(torch.int64).view(world, -1).tolist()
