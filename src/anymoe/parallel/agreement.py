"""Ranks compare notes, so that all raise or none does. One that raised by itself would leave the others waiting."""

import time
from typing import Any

import torch
import torch.distributed as dist


def gather(group: dist.ProcessGroup, device: torch.device, value: Any) -> list[Any]:
    """Each rank's value."""
    values, index = [None] * group.size(), None if device.type == "cpu" else device.index
    # NCCL sends objects through the current device, and gloo's threads cannot write to inference tensors.
    with torch.accelerator.device_index(index), torch.inference_mode(False), torch.device("cpu"):
        dist.all_gather_object(values, value, group)
    return values


def agree(group: dist.ProcessGroup, device: torch.device, given: dict[str, Any], problem: str | None = None) -> None:
    """Raises on every rank if one has a `problem`, or was given other arguments than the first."""
    answers = gather(group, device, (given, problem))
    for rank, (theirs, problem) in enumerate(answers):
        if problem:
            everywhere = all(other == problem for _, other in answers)
            raise ValueError(problem if everywhere else f"on rank {rank}, {problem}")
        for name, first in answers[0][0].items():
            if repr(value := theirs[name]) != repr(first) and value != first:  # by repr, NaN equals itself
                raise ValueError(f"{name} is {first!r} on rank 0 and {value!r} on rank {rank}, but must be the same")


def meet(group: dist.ProcessGroup, timeout: float, call: str) -> None:
    """Waits in the group's store for all ranks to make this call. In a collective, a lone rank would hang or abort."""
    store, deadline = dist.PrefixStore(f"anymoe/{call}", group.get_group_store()), time.monotonic() + timeout
    turn, absent, pause = store.add(str(group.rank()), 1), list(range(group.size())), 1e-4
    while absent := [rank for rank in absent if store.add(str(rank), 0) < turn]:
        if time.monotonic() > deadline:
            store.add(str(group.rank()), -1)
            names = " and ".join(f"rank {rank}" for rank in absent)
            raise TimeoutError(f"{names} did not come to {call} (timeout={timeout:g} s), which all ranks must call")
        time.sleep(pause := min(2 * pause, 0.05))
