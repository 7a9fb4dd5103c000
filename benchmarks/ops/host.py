"""What a call costs the host, beside stock transformers or another checkout of anymoe, at the qwen3-30b shape.

    python benchmarks/ops/host.py [--baseline CHECKOUT] [--out FILE]

The host's time is the time to enqueue a call on an idle GPU: the median of many, taken in turns. The kernels' own
time and the peak of memory show what else differs. `--part` runs some parts only, as to compile side by side.
"""

import importlib
import json
import random
import re
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import typer

import anymoe
from anymoe.bench.measure import describe, graphed, in_turns, worst_row

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
E, H, WIDTH, K, LONG = (128, 2048, 768, 8, 16_384) if GPU else (16, 64, 32, 8, 64)  # a CPU only tries the script


def import_checkout(checkout, folder):
    """As the package `earlier`, so that both can take turns in one process."""
    for file in (checkout / "src/anymoe").rglob("*.py"):
        copy = Path(folder, "earlier", file.relative_to(checkout / "src/anymoe"))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(re.sub(r"\banymoe\b", "earlier", file.read_text()))
    sys.path.insert(0, folder)
    return importlib.import_module("earlier")


def normal(*shape, std=1.0):
    return torch.empty(shape, device=DEVICE, dtype=torch.bfloat16).normal_(0, std).requires_grad_()


def batch(tokens):
    """x, ids, weights and the result's gradient."""
    weights, ids = torch.rand(tokens, E, device=DEVICE).topk(K)
    return normal(tokens, H), ids, weights.bfloat16().requires_grad_(), normal(tokens, H).detach()


def step(function, stacks, x, ids, weights, grad):
    y = function(x, ids, weights)
    return [y.detach(), *torch.autograd.grad(y, (x, weights, *stacks), grad)]


def experts_of(library, stacks, **options):
    return lambda x, ids, weights: library.experts(x, ids, weights, *stacks, **options)


def module_of(library, stacks):
    """transformers' module of experts, with its default implementation unless a library patches it."""
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    sizes = {"vocab_size": 8, "hidden_size": H, "num_hidden_layers": 1, "moe_intermediate_size": WIDTH}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**sizes, num_experts=E, num_experts_per_tok=K))
    module = (library.patch(model) if library else model).model.layers[0].mlp.experts
    module.gate_up_proj, module.down_proj = stacks
    return module


def check(calls):
    first, *others = [call() for call in calls.values()]
    for name, results in zip(list(calls)[1:], others, strict=True):
        if not max(map(worst_row, results, first)) < 0.05:
            raise SystemExit(f"{name} gives other results")


def host_us(calls, turns):
    times, order = {name: [] for name in calls}, random.Random(0)
    for _ in range(turns):
        for name in order.sample(list(calls), len(calls)):
            torch.accelerator.synchronize() if GPU else None
            start = time.perf_counter()
            calls[name]()
            times[name].append(time.perf_counter() - start)
    return {name: round(statistics.median(seconds) * 1e6, 1) for name, seconds in times.items()}


def peak_mib(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return round((torch.cuda.max_memory_allocated() - before) / 2**20, 2)


def kernels_us(call, repeats=10):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            call()
            torch.cuda.synchronize()
    return sum(event.device_time_total for event in profile.key_averages()) / repeats


def on_the_gpu(calls):
    """By the profiler: a graph has memory of its own, whose place alone moves a short step by several percent."""
    if not (GPU and calls):
        return {}
    turns = [{name: kernels_us(call) for name, call in calls.items()} for _ in range(5)]
    times = {name: round(statistics.median(turn[name] for turn in turns), 1) for name in calls}
    return {"kernels_us": times, "peak_mib": {name: peak_mib(call) for name, call in calls.items()}}


class Nothing(torch.autograd.Function):
    """What autograd itself costs a step."""

    forward = staticmethod(lambda ctx, x: x.detach())
    backward = staticmethod(lambda ctx, grad: grad)


def training(libraries, stacks, tokens, turns):
    inputs = batch(tokens)
    calls = {name: partial(step, experts_of(library, stacks), stacks, *inputs) for name, library in libraries.items()}
    modules = {"stock transformers": None} | {f"{name}, patched": library for name, library in libraries.items()}
    every = calls | {name: partial(step, module_of(one, stacks), stacks, *inputs) for name, one in modules.items()}
    check(every)
    every["autograd alone"] = lambda: torch.autograd.grad(Nothing.apply(inputs[0]), inputs[0], inputs[3])
    return {"host_us": host_us(every, turns)}, calls


@torch.no_grad()
def one_token(libraries, stacks, format, turns):
    (x, ids, weights, _), calls = batch(1), {}
    for name, library in libraries.items():
        own = (
            [library.formats.pack(stack, format) for stack in stacks]
            if format
            else [stack.detach() for stack in stacks]
        )
        calls[name] = partial(library.experts, x.detach(), ids, weights.detach(), *own)
    check(calls)
    return {"host_us": host_us(calls, 3 * turns)}, calls


def new_counts(libraries, stacks, around, turns):
    """Each call has a token count that the process has never seen, within a quarter of `around`."""
    counts = random.Random(0).sample(range(3 * around // 4, 5 * around // 4), turns + 1)
    whole, function, calls = batch(2 * around), experts_of(libraries["anymoe"], stacks), {}
    for name, sizes in (("repeated", [around] * turns), ("new", [n for n in counts if n != around])):
        batches = [[part.detach()[:n].requires_grad_(part.requires_grad) for part in whole] for n in sizes]
        calls[name] = lambda batches=batches: step(function, stacks, *batches.pop())
    return {"host_us": host_us(calls, turns)}, {}


def long_step(libraries, stacks, precision, turns):
    inputs, functions = batch(LONG), {n: experts_of(one, stacks, precision=precision) for n, one in libraries.items()}
    calls = {name: partial(step, function, stacks, *inputs) for name, function in functions.items()}
    check(calls)
    work = calls | {f"{name}, graph": graphed(call) for name, call in calls.items() if GPU}
    step_ms = {name: round(ms, 3) for name, ms in in_turns(work, DEVICE, 200, 5).items()}
    return {"host_us": host_us(calls, turns // 5 + 1), "step_ms": step_ms}, calls


PARTS = {
    "training_512": (training, 512),
    "training_2048": (training, 2048),
    "one_token_bf16": (one_token, None),
    "one_token_nvfp4": (one_token, "nvfp4"),
    "new_counts_512": (new_counts, 512),
    "new_counts_2048": (new_counts, 2048),
    "long_bf16": (long_step, None),
    "long_fp8": (long_step, "fp8_rowwise"),
}


def main(baseline: Path | None = None, out: Path | None = None, part: list[str] | None = None, turns: int = 200):
    torch.manual_seed(0)
    shapes = (E, 2 * WIDTH, H), (E, H, WIDTH)
    stacks = [torch.nn.Parameter(normal(*shape, std=shape[2] ** -0.5).detach()) for shape in shapes]
    report, profiled = describe(DEVICE), {}
    with tempfile.TemporaryDirectory() as folder:
        libraries = {"anymoe": anymoe} | ({"baseline": import_checkout(baseline, folder)} if baseline else {})
        for name in part or PARTS:
            measure, setting = PARTS[name]
            report[name], calls = measure(libraries, stacks, setting, turns)
            profiled[name] = calls
        for name, calls in profiled.items():  # last, since a profiler leaves the host's launches slower
            report[name] |= on_the_gpu(calls)
            print(name, report[name], flush=True)
    if out:
        out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
