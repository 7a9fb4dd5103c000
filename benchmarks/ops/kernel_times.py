"""A training step kernel by kernel, each product beside cuBLAS on evenly shared rows.

python benchmarks/ops/kernel_times.py [--model qwen3-30b]... [--precision fp8_rowwise] [--out FILE]
"""

import json
import statistics
from functools import partial
from pathlib import Path

import torch
import typer
from torch.profiler import ProfilerActivity, profile

import anymoe
from anymoe.bench.measure import describe, training_step
from problems import build, cublas_bound

_REPEATS = 30


def kernel_times(work):
    """Each launch's name and median µs, once the clocks have settled."""
    for _ in range(_REPEATS):
        work()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(_REPEATS):
            work()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type.name == "CUDA" and "Memset" not in event.name]
    events.sort(key=lambda event: event.time_range.start)
    count = len(events) // _REPEATS
    return [(events[i].name, statistics.median(event.device_time for event in events[i::count])) for i in range(count)]


def main(model: list[str] = ["qwen3-30b"], precision: str | None = None, out: Path | None = None):  # noqa: B006
    report, experts = describe(torch.device("cuda")), partial(anymoe.experts, precision=precision)
    for name in model:
        call = build(name)
        ours = kernel_times(training_step(experts, call, torch.randn_like(call.args[0])))
        bounds = iter(kernel_times(cublas_bound(call)))
        print(f"{name:32}{'µs':>8}{'cuBLAS':>8}")
        report[name] = []
        for kernel, time in ours:
            times = [time, next(bounds)[1]] if kernel.startswith(("hopper_", "ragged_")) else [time]
            report[name].append([kernel[:29], *map(round, times)])
            print(f"  {kernel[:29]:30}", *(f"{time:7.0f}" for time in times))
    if out:
        out.write_text(json.dumps(report) + "\n")


if __name__ == "__main__":
    typer.run(main)
