"""Find the fastest tiles for the GPU at hand, and print its line for `TILES` in `src/anymoe/kernels/tiles.py`.

    python benchmarks/kernels/tiles.py [--jobs 8] [--quick] [--out tiles.json]

Every candidate is compiled in a worker process, and compared with the present tiles' results. Those that fit and agree
are then timed one at a time: the large tile on two training steps, and the small one on decoding 16 and 64 tokens. It
takes a few minutes and about 8 GB. On Hopper it times the portable kernels, since Hopper's own have one fixed tile.
"""

import contextlib
import functools
import itertools
import json
import multiprocessing
import os
import statistics
from pathlib import Path
from unittest import mock

import torch
import triton
import typer

import anymoe
from anymoe.bench.measure import describe, graphed, median_ms, training_step, worst_row
from anymoe.catalog.operators import OPERATORS
from anymoe.kernels import tiles
from anymoe.kernels.device import current_target
from anymoe.kernels.gemm import hopper
from anymoe.kernels.tiles import Tile
from anymoe.ops.backend import forget_plans
from anymoe.shapes import Shape

# Qwen3-30B's and DeepSeek-V3's experts, but fewer of them, each with as many rows as in training.
STEPS = [(Shape(2048, 768, 32, 8), 4096), (Shape(7168, 2048, 8, 4), 4096)]
DECODES = [(Shape(2048, 768, 128, 8), tokens) for tokens in (16, 64)]
SMALL = {"gemm": (300,), "few_rows": (16, 64)}  # the tokens with which a candidate is compiled and checked
FULL = {
    "gemm": itertools.product((64, 128, 256), (64, 128, 256), (32, 64), (4, 8), (2, 3, 4)),
    "few_rows": itertools.product((16,), (32, 64, 128), (64, 128, 256), (4,), (2, 3, 4)),
}


def candidates(field, quick):
    """The present tile first. `quick` keeps those that differ from it in one number."""
    target, present = current_target(), getattr(tiles.tiles_of(current_target()), field)
    found = [present]
    for tile in map(Tile._make, FULL[field]):
        sums = tile.rows * tile.cols // (tile.warps * target.warp_size)  # registers of a thread
        stage = 2 * tile.depth * (tile.rows + tile.cols)
        likely = (field == "few_rows" or 32 <= sums <= 128) and stage * (tile.stages - 1) <= target.shared_memory
        changes = sum(new != old for new, old in zip(tile, present, strict=True))
        if likely and changes > 0 and not (quick and changes > 1):
            found.append(tile)
    return found


@contextlib.contextmanager
def forced(field, tile):
    target = current_target()
    entry = {target.name: tiles.tiles_of(target)._replace(**{field: tile})}
    with mock.patch.dict(tiles.TILES, entry), mock.patch.object(hopper, "ENABLED", False):
        forget_plans()
        yield
    forget_plans()


def problems(field, sizes):
    """For the large tile a training step, and for the small one a call."""
    for shape, tokens in sizes:
        name = "experts" if field == "gemm" else "experts_prefill"
        call = OPERATORS[name].build(shape, tokens, torch.bfloat16, "cuda")
        yield training_step(anymoe.experts, call, torch.randn_like(call.args[0])) if field == "gemm" else call


@functools.cache
def small_problems(field):
    """They compile the same kernels as the timed ones, in little memory."""
    return list(problems(field, [(Shape(512, 256, 8 if field == "gemm" else 64, 8), n) for n in SMALL[field]]))


def fault(job):
    """Why a tile cannot be used, or None."""
    field, tile, present = job
    for work in small_problems(field):
        with forced(field, present):
            expected = work()
        try:
            with forced(field, tile):
                got = work()
        except (triton.TritonError, RuntimeError) as error:
            return str(error).splitlines()[0]
        pairs = zip(got, expected, strict=True) if field == "gemm" else [(got, expected)]
        if not max(worst_row(*pair) for pair in pairs) < 0.02:
            return "WRONG RESULTS: please report this"
    return None


def main(jobs: int = min(8, os.cpu_count()), quick: bool = False, out: Path | None = None):
    device, best = torch.device("cuda"), {}
    report = {**describe(device), "target": current_target().name}
    found = {field: candidates(field, quick) for field in FULL}
    todo = [(field, tile, options[0]) for field, options in found.items() for tile in options]
    with multiprocessing.get_context("spawn").Pool(jobs) as pool:
        faults = {job[:2]: cause for job, cause in zip(todo, pool.map(fault, todo, 1), strict=True) if cause}
    for (_, tile), cause in faults.items():
        print(f"skipped {tuple(tile)}: {cause}")

    for field, sizes in (("gemm", STEPS), ("few_rows", DECODES)):
        times = {tile: [] for tile in found[field] if (field, tile) not in faults}
        for work in problems(field, sizes):
            totals = dict.fromkeys(times, 0.0)
            for tile in [*times, *reversed(times)]:  # the card warms up meanwhile
                with forced(field, tile):
                    totals[tile] += median_ms(graphed(work), device, 200 if field == "gemm" else 20)
            for tile, total in totals.items():
                times[tile].append(round(total / 2, 4))
        ranked = sorted(times, key=lambda tile: statistics.geometric_mean(times[tile]))
        best[field], report[field] = ranked[0], [{"tile": tile, "ms": times[tile]} for tile in ranked]
        for tile in dict.fromkeys([*ranked[:5], found[field][0]]):
            print(f"{field:9}{tuple(tile)!s:24}{times.get(tile)} ms", "(present)" if tile == found[field][0] else "")

    print(f'"{report["target"]}": Tiles(Tile{tuple(best["gemm"])}, Tile{tuple(best["few_rows"])}),')
    if out:
        out.write_text(json.dumps(report) + "\n")


if __name__ == "__main__":
    typer.run(main)
