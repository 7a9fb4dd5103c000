"""The transport over Triton kernels and memory that all ranks can address. The host never waits in a call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anymoe.kernels.exchange.all_to_all import all_to_all
from anymoe.kernels.exchange.buffers import REFUSED, Buffers, headers_in, make_buffers
from anymoe.kernels.exchange.handshake import handshake
from anymoe.operands import Batch, Count
from anymoe.ops.backend import Backend, Step
from anymoe.parallel.transport.headers import Header, Settings, judge, make_header, silence


@Step
def exchange(
    run: Backend,
    buffers: Buffers,
    splits: Tensor,
    header: Header,
    rows: Count,
    reverse: bool,
    zero: bool,
    direct: bool,
    *tensors: Batch,
) -> tuple[Tensor, ...]:
    return tuple(all_to_all(buffers, tensors, splits, header, rows, reverse=reverse, zero=zero, direct=direct))


class Peer:
    """`buffer` is this rank's, its head zeroed, and `addresses` are all ranks'. `mappings` keeps those valid."""

    name = "peer"

    def __init__(self, settings: Settings, rank: int, buffer: Tensor, addresses: list[int], mappings: object) -> None:
        assert settings.max_rows is not None
        self.settings, self.buffer, self.mappings, self.device = settings, buffer, mappings, buffer.device
        self.fault = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=buffer.is_cuda)  # the kernels write it
        table = torch.tensor([*addresses, self.fault.data_ptr()], device=self.device)
        self.buffers = make_buffers(table, rank, settings.max_rows, settings.timeout)

    def move(
        self, tensors: Sequence[Tensor], splits: Tensor, rows: int | None, reverse: bool, raw: bool, zero: bool = True
    ) -> list[Tensor]:
        assert rows is not None
        if self.fault.item():
            self.check()
        header = make_header(self.settings, self.device, self.buffers.world, tensors, splits, rows, reverse, raw)
        if header.complaint:
            with torch.accelerator.device_index(self.device.index):
                handshake(self.buffers, self.buffers.table.new_zeros(self.buffers.world), header)
            self.check()
        return list(exchange(*self.buffers, splits, *header, rows, reverse, zero and (reverse or raw), True, *tensors))

    def check(self) -> None:
        if self.buffer.is_cuda:
            torch.cuda.synchronize(self.device)  # a graph may have been replayed on any stream
        if (fault := int(self.fault)) == REFUSED:
            judge(self.settings, headers_in(self.buffer, self.buffers.world))
        if fault:
            raise silence([fault - 1], self.settings)
