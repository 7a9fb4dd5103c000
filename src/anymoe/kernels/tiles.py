"""Each target's tiles. `gemm/choose.py` and `decode/choose.py` derive a product's own from these."""

from typing import NamedTuple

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
    "sm_87": _SMALL_NVIDIA,
    "sm_89": _SMALL_NVIDIA,
    "sm_90": _HOPPER,
    "sm_100": _HOPPER,
    "sm_103": _HOPPER,
    "sm_110": _HOPPER,
    "sm_120": _SMALL_NVIDIA,
    "sm_121": _SMALL_NVIDIA,
    "gfx90a": _CDNA,
    "gfx942": _CDNA,
    "gfx950": _CDNA,
    "gfx1100": _RDNA,
    "gfx1101": _RDNA,
    "gfx1151": _RDNA,
    "gfx1200": _RDNA,
    "gfx1201": _RDNA,
}


def tiles_of(target: Target) -> Tiles:
    if target.name in TILES:
        return TILES[target.name]
    # A stage of either tile takes at most 10 KiB. The pipeline gets half of the shared memory.
    stages = max(1, min(3, target.shared_memory // (2 * 10_240)))
    return Tiles(Tile(64, 64, 32, 4, stages), Tile(16, 64, 64, 4, stages))
