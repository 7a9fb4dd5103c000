"""A training step kernel by kernel, each product beside cuBLAS on evenly shared rows.

python benchmarks/ops/kernel_times.py [--model qwen3-30b]...
"""

import statistics

import torch
import typer
from torch.profiler import ProfilerActivity, profile

import anymoe
from anymoe.bench.measure import training_step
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


def main(model: list[str] = ["qwen3-30b"]):  # noqa: B006
    for name in model:
        call = build(name)
        ours = kernel_times(training_step(anymoe.experts, call, torch.randn_like(call.args[0])))
        bounds = iter(kernel_times(cublas_bound(call)))
        print(f"{name:32}{'µs':>8}{'cuBLAS':>8}")
        for kernel, time in ours:
            bound = f"{next(bounds)[1]:8.0f}" if kernel.startswith(("hopper_gemm", "ragged_")) else ""
            print(f"  {kernel[:29]:30}{time:8.0f}{bound}")


if __name__ == "__main__":
    typer.run(main)
