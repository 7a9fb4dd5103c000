"""The search for tiles: those that differ from the GPU's own in one number are checked against them, then timed.

On Hopper it runs the portable kernels, since Hopper's own have one fixed tile.
"""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch
import triton

from anymoe.bench.measure import forward_and_backward, graphed, median_ms, worst_row
from anymoe.catalog.operators import OPERATORS, Call
from anymoe.kernels import tiles
from anymoe.kernels.device import current_target
from anymoe.kernels.gemm import hopper
from anymoe.kernels.tiles import Tile
from anymoe.ops.backend import forget_plans
from anymoe.shapes import Shape

Problem = tuple[str, Shape, int]  # an operator, and its tokens

# By the field of `Tiles`. Qwen3-30B's and DeepSeek-V3's experts, but fewer, each with as many rows as in training.
PROBLEMS: dict[str, list[Problem]] = {
    "gemm": [("experts", Shape(2048, 768, 32, 8), 4096), ("experts", Shape(7168, 2048, 8, 4), 4096)],
    "few_rows": [("experts_prefill", Shape(2048, 768, 128, 8), tokens) for tokens in (16, 64)],
}
_CHOICES: dict[str, dict[str, tuple[int, ...]]] = {
    "gemm": {"rows": (64, 128, 256), "cols": (64, 128, 256), "depth": (32, 64), "warps": (4, 8), "stages": (2, 3, 4)},
    "few_rows": {"cols": (32, 64, 128), "depth": (64, 128, 256), "stages": (2, 3, 4)},
}


def candidates(field: str) -> list[Tile]:
    """The present tile, then those of its neighbours that are likely to fit."""
    target = current_target()
    present: Tile = getattr(tiles.tiles_of(target), field)

    def likely(tile: Tile) -> bool:
        sums = tile.rows * tile.cols // (tile.warps * target.warp_size)  # registers of a thread
        stage = 2 * tile.depth * (tile.rows + tile.cols)
        return (field == "few_rows" or 32 <= sums <= 128) and stage * (tile.stages - 1) <= target.shared_memory

    neighbours = [present._replace(**{name: n}) for name, numbers in _CHOICES[field].items() for n in numbers]
    return list(dict.fromkeys([present, *filter(likely, neighbours)]))


@contextlib.contextmanager
def _forced(field: str, tile: Tile | None) -> Iterator[None]:
    target = current_target()
    entry = {target.name: tiles.tiles_of(target)._replace(**{field: tile})} if tile else {}
    with mock.patch.dict(tiles.TILES, entry), mock.patch.object(hopper, "ENABLED", False):
        forget_plans()
        try:
            yield
        finally:
            forget_plans()


def _call(problem: Problem, device: torch.device) -> Call:
    name, shape, tokens = problem
    torch.manual_seed(0)
    return OPERATORS[name].build(shape, tokens, torch.bfloat16, device)


def try_tile(field: str, tile: Tile, problems: list[Problem], device: torch.device) -> str:
    """Compiles for a tile, and says "ok" or why it cannot be used. Raises if its results are not the present one's."""
    for problem in problems:
        work = forward_and_backward(_call(problem, device))
        try:
            with _forced(field, tile):
                got = work()
        except triton.OutOfResources as error:
            return f"not applicable: {error}"
        with _forced(field, None):
            errors = [worst_row(*pair) for pair in zip(got, work(), strict=True)]
        if not all(error < 0.02 for error in errors):
            raise ArithmeticError("its results differ from the present tile's")
    return "ok"


def time_tile(field: str, tile: Tile, problems: list[Problem], duration_ms: int, device: torch.device) -> list[float]:
    """The milliseconds of each problem, in a CUDA graph."""
    with _forced(field, tile):
        works = (forward_and_backward(_call(problem, device)) for problem in problems)
        return [median_ms(graphed(work) if device.type == "cuda" else work, device, duration_ms) for work in works]
