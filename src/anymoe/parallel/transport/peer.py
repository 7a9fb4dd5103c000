"""The transport over Triton kernels and memory that all ranks can address. The host never waits in a call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anymoe.kernels.exchange.all_to_all import all_to_all
from anymoe.kernels.exchange.buffers import REFUSED, Buffers, headers_in, make_buffers, marks_in, sketch_in
from anymoe.kernels.exchange.handshake import handshake
from anymoe.operands import Batch, Count
from anymoe.ops.backend import Backend, Step
from anymoe.parallel.transport.collective import Collective
from anymoe.parallel.transport.headers import Header, Settings, different_tokens, judge, make_header, silence
from anymoe.parallel.transport.places import forget_places

_in_graphs: set["Peer"] = set()  # a CUDA graph holds only addresses, and nothing tells when it is gone


@Step
def exchange(
    run: Backend,
    buffers: Buffers,
    splits: Tensor,
    tag: Tensor | None,
    header: Header,
    rows: Count,
    reverse: bool,
    zero: bool,
    direct: bool,
    *tensors: Batch,
) -> tuple[Tensor, ...]:
    return tuple(all_to_all(buffers, tensors, splits, tag, header, rows, reverse=reverse, zero=zero, direct=direct))


class Peer:
    """`buffer` is this rank's, its head zeroed, and `addresses` are all ranks'. `mappings` keeps those valid."""

    name = "peer"

    def __init__(
        self, collective: Collective, settings: Settings, buffer: Tensor, addresses: list[int], mappings: object
    ) -> None:
        assert settings.max_rows is not None
        self.collective, self.stream = collective, torch.cuda.current_stream(buffer.device) if buffer.is_cuda else None
        self.settings, self.buffer, self.mappings, self.device = settings, buffer, mappings, buffer.device
        self.fault = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=buffer.is_cuda)  # the kernels write it
        table = torch.tensor([*addresses, self.fault.data_ptr()], device=self.device)
        self.buffers = make_buffers(table, collective.rank, settings.max_rows, settings.timeout)
        self.board: Any = None
        self.sketch, self.tolerance = sketch_in(self.buffers.state)  # every call compares the ranks' sketches
        self.calls, self.raised = 0, False  # since the hosts last met; whether the program has been told of a fault

    def move(
        self,
        tensors: Sequence[Tensor],
        splits: Tensor,
        rows: int | None,
        reverse: bool,
        raw: bool,
        place: int,
        tag: Tensor | None = None,
        zero: bool = True,
    ) -> list[Tensor]:
        """`tag` is added to `place` on the device. Without `zero`, nobody reads past the rows received."""
        assert rows is not None
        self.poll()
        self.take_turn()
        self.calls += 1
        header = make_header(self.settings, self.device, self.buffers.world, tensors, splits, rows, reverse, raw, place)
        if header.complaint:
            with torch.accelerator.device_index(self.device.index):
                handshake(self.buffers, self.buffers.table.new_zeros(self.buffers.world), None, header)
            self.check()
        seconds = min(self.settings.timeout, self.collective.timeout())
        if self.buffers.timeout_ns != int(seconds * 1e9):
            self.buffers = self.buffers._replace(timeout_ns=int(seconds * 1e9))
        return list(exchange(*self.buffers, splits, tag, *header, rows, reverse, zero, True, *tensors))

    def take_turn(self) -> None:
        """There is one buffer, so a call on another stream waits for the one before."""
        if (last := self.stream) is None:
            return
        if torch.cuda.is_current_stream_capturing():
            _in_graphs.add(self)
        elif (stream := torch.cuda.current_stream(self.device)) != last:
            stream.wait_stream(last)
            self.stream = stream

    def poll(self) -> None:
        """Raises a fault that the device has found by now."""
        if self.fault.item():
            self.check()

    def check(self) -> None:
        if self.buffer.is_cuda:
            torch.cuda.synchronize(self.device)  # a graph may have been replayed on any stream
        if not (fault := int(self.fault)):
            return
        self.raised, places = True, self.collective.places
        if fault == REFUSED:
            judge(self.settings, places, headers_in(self.buffer, self.buffers.world))
        if fault < REFUSED:
            raise ValueError(different_tokens(REFUSED - fault))
        if marks := marks_in(fault):
            forget_places(self.collective.group)
            raise places.mismatch(*marks)
        raise silence([fault - 1], self.buffers.timeout_ns / 1e9)
