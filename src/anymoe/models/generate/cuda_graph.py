"""Records a function as a CUDA graph, having made sure that it asks nothing of the host."""

import functools
import gc
import traceback
import warnings
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class NoGraph(Exception):
    """Why a model's step cannot be replayed."""


def devices_of(model: Any) -> set[torch.device]:
    return {tensor.device for tensor in chain(model.parameters(), model.buffers())}


def input_device(model: Any) -> torch.device:
    """An offloaded first layer fetches its inputs from the host."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def on_gpu(model: Any) -> bool:
    return any(device.type == "cuda" for device in devices_of(model))


def check_placement(model: Any, group: dist.ProcessGroup | None) -> None:
    if len(devices := devices_of(model)) > 1:
        names = sorted("offloaded" if device.type == "meta" else str(device) for device in devices)
        raise NoGraph(f"the model's weights are in several places ({', '.join(names)})")
    if group is not None and (backend := dist.get_backend(group)) != "nccl":
        raise NoGraph(f"the ranks talk over {backend}, which needs the host")


def record(step: Callable[[], Tensor], device: torch.device, *, check: bool, pool: Any = None) -> Callable[[], Tensor]:
    """A function that replays the step's kernels, and returns the same tensor each time. The step runs to warm up.

    Args:
        check: raise `NoGraph` if the step waits for the GPU. A failed capture would leave PyTorch's streams and
            generators unusable, so this is tried beforehand. It makes every other thread's waits fail meanwhile.
        pool: memory to share with graphs that never run at the same time.
    """
    stream, graph = _stream(device), torch.cuda.CUDAGraph()
    collecting = gc.isenabled()
    gc.disable()  # freeing an old graph would break the capture
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            step()  # compiles kernels and makes workspaces
            if check:
                _run_without_waits(step)
            # A server copies its next request to the GPU on another thread, and NCCL polls on one.
            with torch.cuda.graph(graph, pool, stream=stream, capture_error_mode="thread_local"):
                result = step()
    finally:
        if collecting:
            gc.enable()
        torch.cuda.synchronize(device)

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """One for all recordings, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def _run_without_waits(step: Callable[[], Tensor]) -> None:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        culprit = [frame for frame in frames if frame.f_code.co_name != "__torch_function__"][-1]
        raise NoGraph(f"{culprit.f_code.co_qualname} needs the host at every token") from error
    finally:
        torch.cuda.set_sync_debug_mode(before)
