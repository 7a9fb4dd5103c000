"""Launch shapes of the norm's kernels: nothing that is compiled in depends on the number of rows."""

from typing import NamedTuple

from anymoe.kernels.addressing import next_power_of_2
from anymoe.targets import Target


class NormTile(NamedTuple):
    """A program takes `rows` x `cols` at a time. A row wider than `cols` is read twice."""

    rows: int
    cols: int
    warps: int
    stages: int = 1  # backward: one more than the tiles that are on their way into shared memory


# Forward: the widest row that stays in registers, the least elements of a program, and the elements of a thread.
_WIDEST, _LEAST, _THREAD = 16_384, 2048, 16
# Backward: one program fills a processor's registers, with so many elements on so many threads.
_TILE, _THREADS, _STAGES = 8192, 512, 3
_PIECE = 4096  # of a row that does not stay in registers


def _cols(width: int, widest: int) -> int:
    return max(next_power_of_2(width), 16) if width <= widest else _PIECE


def forward_tile(target: Target, width: int) -> NormTile:
    cols = _cols(width, _WIDEST)
    rows = max(_LEAST // cols, 1)
    return NormTile(rows, cols, min(rows * cols // _THREAD, 512) // target.warp_size)


def backward_tile(target: Target, width: int, element_bytes: int, aligned: bool) -> NormTile:
    """`element_bytes` is what the kernel reads for one element, over all its inputs.

    Only `aligned` ones are loaded ahead: the others need the shared memory to change their layout.
    """
    cols = _cols(width, _TILE)
    buffers = (target.shared_memory - 2048) // (_TILE * element_bytes) if aligned else 0  # the rest is for the sums
    return NormTile(_TILE // cols, cols, _THREADS // target.warp_size, min(1 + buffers, _STAGES))


def backward_programs(target: Target, tiles: int, pieces: int) -> int:
    """How many programs share the `tiles` of each of a row's `pieces`. Each writes a partial weight gradient."""
    return min(tiles, max(target.processors // pieces, 1))
