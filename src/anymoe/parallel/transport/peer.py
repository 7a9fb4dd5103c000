"""The transport over Triton kernels and memory that all ranks can address. The host never waits in a call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anymoe.kernels.exchange.all_to_all import exchange
from anymoe.kernels.exchange.buffers import REFUSED, headers_in, make_link
from anymoe.kernels.exchange.handshake import handshake
from anymoe.parallel.transport.headers import Settings, make_header, silence, verdict


class Peer:
    """`buffer` is this rank's, its head zeroed, and `addresses` are all ranks'. `mappings` keeps those valid."""

    name = "peer"

    def __init__(self, settings: Settings, rank: int, buffer: Tensor, addresses: list[int], mappings: object) -> None:
        assert settings.max_rows is not None
        self.settings, self.buffer, self.mappings, self.device = settings, buffer, mappings, buffer.device
        self.fault = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=buffer.is_cuda)  # the kernels write it
        table = torch.tensor([*addresses, self.fault.data_ptr()], device=self.device)
        self.link = make_link(table, rank, settings.max_rows, settings.timeout)

    def move(
        self, tensors: Sequence[Tensor], splits: Tensor, rows: int | None, reverse: bool, raw: bool, zero: bool = True
    ) -> list[Tensor]:
        assert rows is not None
        if self.fault.item():
            self.check()
        header = make_header(self.settings, self.device, self.link.world, tensors, splits, rows, reverse, raw)
        with torch.accelerator.device_index(self.device.index):
            if header.complaint:
                handshake(self.link, self.link.table.new_zeros(self.link.world), header)
                self.check()
            return exchange(self.link, tensors, splits, header, rows, reverse=reverse, zero=zero and (reverse or raw))

    def check(self) -> None:
        if self.buffer.is_cuda:
            torch.cuda.synchronize(self.device)  # a graph may have been replayed on any stream
        if (fault := int(self.fault)) == REFUSED:
            raise ValueError(verdict(self.settings, headers_in(self.buffer, self.link.world)))
        if fault:
            raise silence([fault - 1], self.settings)
