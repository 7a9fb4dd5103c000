"""The transport over Triton kernels and memory that all ranks can address. The host never waits in a call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anymoe.kernels.exchange.all_to_all import all_to_all
from anymoe.kernels.exchange.buffers import REFUSED, Buffers, headers_in, make_buffers
from anymoe.kernels.exchange.handshake import handshake
from anymoe.operands import Batch, Count
from anymoe.ops.backend import Backend, Step
from anymoe.parallel.transport.collective import Collective
from anymoe.parallel.transport.headers import Header, Settings, judge, make_header, silence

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
        if self.fault.item():
            self.check()
        if self.stream is not None:
            self._take_turn(self.stream)
        header = make_header(self.settings, self.device, self.buffers.world, tensors, splits, rows, reverse, raw, place)
        if header.complaint:
            with torch.accelerator.device_index(self.device.index):
                handshake(self.buffers, self.buffers.table.new_zeros(self.buffers.world), None, header)
            self.check()
        seconds, zero = min(self.settings.timeout, self.collective.timeout()), zero and (reverse or raw)
        if self.buffers.timeout_ns != int(seconds * 1e9):
            self.buffers = self.buffers._replace(timeout_ns=int(seconds * 1e9))
        return list(exchange(*self.buffers, splits, tag, *header, rows, reverse, zero, True, *tensors))

    def _take_turn(self, last: torch.cuda.Stream) -> None:
        """There is one buffer, so a call on another stream waits for the one before."""
        if torch.cuda.is_current_stream_capturing():
            _in_graphs.add(self)
        elif (stream := torch.cuda.current_stream(self.device)) != last:
            stream.wait_stream(last)
            self.stream = stream

    def check(self) -> None:
        if self.buffer.is_cuda:
            torch.cuda.synchronize(self.device)  # a graph may have been replayed on any stream
        if (fault := int(self.fault)) == REFUSED:
            judge(self.settings, self.collective.places, headers_in(self.buffer, self.buffers.world))
        if fault:
            raise silence([fault - 1], self.buffers.timeout_ns / 1e9)
