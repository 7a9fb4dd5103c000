"""The board of a group's peer transports, as a host uses it that waits in an exchange of the collective transport."""

import contextlib
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from anymoe.kernels.exchange.barrier import PATIENCE, notice
from anymoe.kernels.exchange.buffers import marks_in

_SECONDS = PATIENCE / 1e9


class Board:
    """`holder` keeps the `address` valid."""

    def __init__(self, address: int, holder: object, rank: int, device: torch.device) -> None:
        self.address, self.holder, self.rank, self.device = address, holder, rank, device
        self.peers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.verdict = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
        self.table = torch.tensor([address, self.verdict.data_ptr()], device=device)
        self._post(-1)  # loading the kernel later could wait for a device that waits for another rank

    def _post(self, place: int) -> None:
        for peer in self.peers:  # so that no rank can be waiting for one of this rank's earlier exchanges
            peer.take_turn()
        with torch.accelerator.device_index(self.device.index):
            notice(self.table, self.rank, place)

    @contextlib.contextmanager
    def waiting(self, place: int, explain: Callable[..., Exception]) -> Iterator[Callable[[], None]]:
        """Gives a function to call now and then. It raises once a device that waits for this rank has found it here."""
        began = due = time.monotonic() + _SECONDS

        def poll() -> None:
            nonlocal due
            if time.monotonic() > due:
                due = time.monotonic() + _SECONDS / 4
                self._post(place)
            if due > began and self.verdict.item():
                time.sleep(_SECONDS)  # as the devices do, before they read which verdict has prevailed
                self._post(place)
                if self.device.type == "cuda":
                    torch.cuda.synchronize(self.device)
                raise explain(*marks_in(int(self.verdict)))

        try:
            yield poll
        finally:
            if due > began:
                self._post(-1)
