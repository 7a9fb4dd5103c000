"""Transfers that are started and later waited for, and the processors that the GEMMs leave to them meanwhile."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from anymoe.targets import Target

SPARE = 16  # processors, unless NCCL_MAX_CTAS says how many NCCL takes


class Transfer:
    """It keeps what `work` reads, whose memory the caller's stream must not use again before it has waited."""

    def __init__(self, result: Any, work: object = None, done: Any = None) -> None:
        self.result, self.work, self.done = result, work, done

    def wait(self) -> Any:
        """The result, once. Only the current stream waits, not the host."""
        if self.done is not None:
            self.done.wait(torch.cuda.current_stream(self.done.device))
        result, self.result, self.work, self.done = self.result, None, None, None
        return result

    __del__ = wait  # after an error


class Lane:
    """A link's own stream, on which its transfers run in turn. On a CPU each runs as it is started.

    `slow` says that a transfer may outlast the product that follows its start: between machines, or over PCIe.
    """

    def __init__(self, device: torch.device, ranks: int, machines: int) -> None:
        self.device, self.spare, self.slow = device, 0, machines > 1
        self.stream: torch.cuda.Stream | None = None
        self.caller: torch.cuda.Stream | None = None  # the stream of the last start
        if device.type == "cuda":
            self.stream = torch.cuda.Stream(device, priority=-1)
            others = set(range(torch.cuda.device_count())) - {device.index}
            self.slow |= not all(torch.cuda.can_device_access_peer(device, other) for other in others)
            self.spare = _spare(torch.cuda.get_device_properties(device).multi_processor_count) if ranks > 1 else 0

    def start(self, work: Callable[[], Any], beside: bool) -> Transfer:
        """`beside` says that the caller has something to do before it waits.

        What `work` allocates belongs to this stream, which uses it again only after a later start has waited here.
        """
        if self.stream is None or not beside:
            return Transfer(work())
        caller = torch.cuda.current_stream(self.device)
        if not torch.cuda.is_current_stream_capturing():
            if self.caller not in (None, caller):
                self.stream.wait_stream(self.caller)
            self.caller = caller
        self.stream.wait_stream(caller)
        with torch.cuda.stream(self.stream):
            return Transfer(work(), work, self.stream.record_event())

    def leaving_room(self, running: bool, first: bool) -> contextlib.AbstractContextManager[None]:
        """For a product while a transfer is `running`, which is the `first` since its start or a later one.

        Our GEMMs deal their tiles out in advance, to a program for each processor. One that found its processor taken
        by the transfer would start late, and hold up all the others. The results' bits are the same either way.
        """
        if not (self.spare and running and (first or self.slow)):
            return contextlib.nullcontext()
        from anymoe.kernels.device import assume_target, current_target

        with torch.accelerator.device_index(self.device.index):
            return assume_target(_without(current_target(), self.spare))


def _spare(processors: int) -> int:
    limit = os.environ.get("NCCL_MAX_CTAS", "")
    return min(int(limit), processors // 4) if limit.isdigit() else min(SPARE, processors // 8)


@functools.cache
def _without(target: Target, spare: int) -> Target:
    return dataclasses.replace(target, processors=max(target.processors - spare, 1))
