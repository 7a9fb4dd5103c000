"""Tile sizes, as a pure function of the problem and the target."""

from typing import NamedTuple

import torch

from anymoe.kernels.addressing import next_power_of_2
from anymoe.targets import Target


class Tile(NamedTuple):
    """One program's share of a GEMM: a [rows, cols] block of the result, `depth` of the sum at a time."""

    rows: int
    cols: int
    depth: int
    warps: int
    stages: int

    @property
    def block(self) -> tuple[int, int, int]:
        return self.rows, self.cols, self.depth


class Tiles(NamedTuple):
    """A target's tiles for 16-bit operands. All others are derived from these."""

    gemm: Tile
    few_rows: Tile


_HOPPER = Tiles(Tile(128, 256, 64, 8, 3), Tile(16, 64, 128, 4, 4))
_SMALL_NVIDIA = Tiles(Tile(128, 128, 32, 8, 4), Tile(16, 64, 128, 4, 3))
_CDNA = Tiles(Tile(128, 128, 64, 8, 2), Tile(16, 64, 128, 4, 2))
_RDNA = Tiles(Tile(128, 64, 32, 8, 2), Tile(16, 64, 64, 4, 2))

TILES = {
    "sm_80": Tiles(Tile(128, 256, 32, 8, 4), Tile(16, 64, 128, 4, 4)),
    "sm_86": _SMALL_NVIDIA,
    "sm_89": _SMALL_NVIDIA,
    "sm_90": _HOPPER,
    "sm_100": _HOPPER,
    "sm_103": _HOPPER,
    "sm_120": _SMALL_NVIDIA,
    "gfx90a": _CDNA,
    "gfx942": _CDNA,
    "gfx950": _CDNA,
    "gfx1100": _RDNA,
    "gfx1201": _RDNA,
}


def tiles_of(target: Target) -> Tiles:
    if target.name in TILES:
        return TILES[target.name]
    # A stage of either tile takes at most 10 KiB. The pipeline gets half of the shared memory.
    stages = max(1, min(3, target.shared_memory // (2 * 10_240)))
    return Tiles(Tile(64, 64, 32, 4, stages), Tile(16, 64, 64, 4, stages))


def gemm_tile(
    target: Target, dtype: torch.dtype, rows: int, cols: int, wide_loads: bool, result: torch.dtype | None = None
) -> Tile:
    """The tile for one group's result of about [rows, cols]. `result` is its dtype, if that is not the operands'."""
    full = tile = tiles_of(target).gemm
    if torch.float32 in (dtype, result) or not wide_loads:  # operands or their addresses crowd the registers
        tile = Tile(64, 64, 16 if dtype == torch.float32 else 32, 4, tile.stages)
    if rows <= 64:  # bound by reading the weights, where more and smaller programs do better
        tile = tile._replace(rows=64, cols=min(tile.cols, 128))
    tile = tile._replace(cols=min(tile.cols, max(32, next_power_of_2(cols))))
    if tile != full and tile.rows * tile.cols <= 64 * 128:
        tile = tile._replace(warps=4)
    return tile._replace(depth=2 * tile.depth) if dtype.itemsize == 1 and wide_loads else tile


def few_rows_tile(target: Target, dtype: torch.dtype, depth_contiguous: bool) -> Tile:
    """The tile for decoding. Its long side follows the weights' memory."""
    tile = tiles_of(target).few_rows
    if dtype == torch.float32:
        return tile._replace(depth=32)
    return tile if depth_contiguous else tile._replace(cols=2 * tile.cols, depth=tile.depth // 2)


def packed_tile(target: Target, dtype: torch.dtype, planes: int, fast: bool, rows: int, groups: int) -> Tile:
    """The tile for packed weights, `planes` to a word. `fast` decodes them in pairs; singly they fill the registers."""
    stages = min(3, tiles_of(target).few_rows.stages)
    if dtype == torch.float32:
        return Tile(16, 32, 16 * planes, 4, stages)
    if rows > max(16, 12 * groups):
        return Tile(64 if rows > max(32, 24 * groups) else 32, 64, 128 if fast else 32 * planes, 4, stages)
    if not fast:
        return Tile(16, 64, 32 * planes, 4, stages)
    height = 8 if rows <= max(8, 4 * groups) else 16
    return Tile(height, 32, 256, 2, stages) if planes == 4 else Tile(height, 64, 128, 4, stages + 1)
