"""Times, memory and agreement of functions that take the arguments of `anymoe.experts`."""

import random
import statistics
import timeit
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from anymoe.catalog.operators import Call
from anymoe.private.torch import tree_leaves

Implementation = Callable[..., Tensor]
Work = Callable[[], Any]
Beside = Iterable[tuple[tuple[str, str], Work]]  # more to time in the same turns, by name and figure
Key = TypeVar("Key")
_MIB = 2**20


@dataclass
class Result:
    """One implementation's figures by name. If it was not timed, `failure` says why."""

    figures: dict[str, float] = field(default_factory=dict)
    failure: str | None = None
    agrees: bool = True


def describe(device: torch.device) -> dict[str, str]:
    """What a figure was measured on."""
    if device.type == "cpu":
        return {"device": f"CPU, {torch.get_num_threads()} threads", "torch": torch.__version__}
    import triton

    return {"device": torch.cuda.get_device_name(device), "torch": torch.__version__, "triton": triton.__version__}


def median_ms(work: Work, device: torch.device, duration_ms: int = 300) -> float:
    """On a GPU, the median by device events, with the L2 cache emptied before each run."""
    if device.type == "cpu":
        return 1e3 * timeit.timeit(work, number=1)
    from triton.testing import do_bench

    return do_bench(work, warmup=duration_ms // 4, rep=duration_ms, return_mode="median")


def in_turns(work: Mapping[Key, Work], device: torch.device, duration_ms: int, rounds: int = 3) -> dict[Key, float]:
    """The median milliseconds of each. They take turns in changing order, so that all meet the same clocks."""
    orders = [random.Random(seed).sample(list(work), len(work)) for seed in range(rounds)]
    turns = [{key: median_ms(work[key], device, duration_ms) for key in order} for order in orders]
    return {key: statistics.median(times[key] for times in turns) for key in work}


def training_step(function: Implementation, call: Call, upstream: Tensor) -> Callable[[], list[Tensor]]:
    """Runs `function` on the call's arguments, and returns the result and every gradient."""
    leaves = [value for value in (*call.args, *call.keywords.values()) if getattr(value, "requires_grad", False)]

    def step() -> list[Tensor]:
        y = function(*call.args, **call.keywords)
        return [y.detach(), *torch.autograd.grad(y, leaves, upstream)]

    return step


def forward_and_backward(call: Call) -> Callable[[], list[Tensor]]:
    """Runs any call of the table, and returns its results and every gradient."""
    leaves = [value for value in tree_leaves((call.args, call.keywords)) if getattr(value, "requires_grad", False)]
    upstream: list[Tensor] = []

    def work() -> list[Tensor]:
        outputs = tree_leaves(call())
        roots = [output for output in outputs if output.requires_grad]
        if not upstream:
            upstream.extend(map(torch.randn_like, roots))
        gradients = torch.autograd.grad(roots, leaves, upstream) if roots else ()
        return [*(output.detach() for output in outputs), *gradients]

    return work


def worst_row(got: Tensor, expected: Tensor) -> float:
    """The largest error of a row, against the usual size of a row."""
    difference = torch.linalg.vector_norm(got - expected, dim=-1, dtype=torch.float32)
    size = torch.linalg.vector_norm(expected, dim=-1, dtype=torch.float32)
    return (difference / (size + size.square().mean().sqrt())).max().item()


def _compare(
    implementations: Mapping[str, Implementation],
    device: torch.device,
    prepare: Callable[[Implementation, Result], tuple[list[Tensor], dict[str, Work]]],
    duration_ms: int,
    beside: Beside = (),
) -> dict[str, Result]:
    """Check each implementation against the first, then time them all."""
    results = {name: Result() for name in implementations}
    work, expected = {}, None
    for name, function in implementations.items():
        try:
            got, timed = prepare(function, results[name])
        except RuntimeError as error:  # out of memory, or sizes and GPUs that a peer does not support
            if expected is None:
                raise
            results[name].failure = str(error).strip().splitlines()[0]
            continue
        expected = expected or got
        errors = [worst_row(*pair) for pair in zip(got, expected, strict=True)]
        tolerance = 0.3 if getattr(function, "keywords", {}).get("precision") else 0.05  # a partial may ask for FP8
        if not all(error < tolerance for error in errors):
            results[name] = Result(failure=f"a row differs by {max(errors):.0%} from the first result", agrees=False)
            continue
        work.update({(name, figure): run for figure, run in timed.items()})
        del got
    del expected
    for (name, figure), ms in in_turns(work | dict(beside), device, duration_ms).items():
        results.setdefault(name, Result()).figures[figure] = ms
    return results


def compare_training(
    implementations: Mapping[str, Implementation], call: Call, beside: Beside = ()
) -> dict[str, Result]:
    """`forward_ms` without gradients, `step_ms` with all of them, and on a GPU `kept_mib` and `peak_mib`.

    Kept is what forward leaves for backward. Peak is the most that a step holds beyond its inputs, gradients included.
    """
    x = call.args[0]
    upstream = torch.randn_like(x)

    def prepare(function: Implementation, result: Result) -> tuple[list[Tensor], dict[str, Work]]:
        def forward() -> Tensor:
            return function(*call.args, **call.keywords)

        infer, step = torch.no_grad()(forward), training_step(function, call, upstream)
        got = [infer(), *step()]
        if x.is_cuda:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            y = forward()
            result.figures["kept_mib"] = (torch.cuda.memory_allocated() - before - y.nbytes) / _MIB
            del y
            step()
            result.figures["peak_mib"] = (torch.cuda.max_memory_allocated() - before) / _MIB
        return got, {"forward_ms": infer, "step_ms": step}

    return _compare(implementations, x.device, prepare, 400, beside)


def graphed(work: Work) -> Callable[[], None]:
    """The replay of `work` as a CUDA graph. Raises, rather than spoiling a capture, if it waits for the GPU."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def compare_decoding(implementations: Mapping[str, Implementation], call: Call) -> dict[str, Result]:
    """`decode_ms`: the forward pass without gradients, on a GPU in a CUDA graph."""
    x = call.args[0]

    def prepare(function: Implementation, result: Result) -> tuple[list[Tensor], dict[str, Work]]:
        infer = torch.no_grad()(lambda: function(*call.args, **call.keywords))
        return [infer()], {"decode_ms": graphed(infer) if x.is_cuda else infer}

    return _compare(implementations, x.device, prepare, 40)
