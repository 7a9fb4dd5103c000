"""Times any entry of the table of operators beside PyTorch."""

import contextlib
from typing import Any

import torch

from anymoe.bench.baseline import on_plain_path, pytorch_call
from anymoe.bench.measure import Work, forward_and_backward, graphed, in_turns
from anymoe.catalog.operators import OPERATORS
from anymoe.shapes import Shape


def time_operator(name: str, shape: Shape, tokens: int, duration_ms: int, device: torch.device) -> dict[str, Any]:
    """The milliseconds of a call with its backward pass, ours and PyTorch's, and which of PyTorch's that is.

    "native" is PyTorch's own operator for the job. Where it has none, or refuses this GPU, it is our "plain" path.
    """
    torch.manual_seed(0)
    call = OPERATORS[name].build(shape, tokens, torch.bfloat16, device)
    ours, theirs = forward_and_backward(call), None
    trains = call.args[0].requires_grad
    if native := pytorch_call(call):
        with contextlib.suppress(RuntimeError):
            (work := forward_and_backward(native))()
            theirs = work
    both: dict[str, Work] = {"ms": ours, "pytorch_ms": theirs or on_plain_path(forward_and_backward(call))}
    in_graphs = False
    if theirs and not trains and device.type == "cuda":
        with contextlib.suppress(RuntimeError):  # on some GPUs PyTorch's waits for the device
            both, in_graphs = {key: graphed(work) for key, work in both.items()}, True
    for work in both.values():
        work()
    times = {key: round(ms, 4) for key, ms in in_turns(both, device, duration_ms).items()}
    return {**times, "pytorch": "native" if theirs else "plain", "cuda_graphs": in_graphs}
