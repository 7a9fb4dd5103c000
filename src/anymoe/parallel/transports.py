"""What a transport does, and how the ranks agree on one."""

import dataclasses
import logging
import uuid
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from anymoe.parallel.collective import Collective
from anymoe.parallel.connect import Unavailable, connect, gather
from anymoe.parallel.headers import Settings

_log = logging.getLogger("anymoe")


class Transport(Protocol):
    name: str

    def move(
        self, tensors: Sequence[Tensor], splits: Tensor, rows: int | None, reverse: bool, raw: bool, zero: bool = True
    ) -> list[Tensor]:
        """The received tensors, `rows` long, and then their splits.

        `max_rows` limits the rows received or, in `reverse`, the rows sent. A result is zero past the received rows
        if `reverse` or `raw`, unless `zero` says that nobody reads there. With `raw` the first tensor may have any
        width and dtype too, if the bytes fit.
        """

    def check(self) -> None: ...


def open_transport(
    group: dist.ProcessGroup, settings: Settings, device: torch.device, asked: str
) -> tuple[Transport, str]:
    """The transport that all ranks take, and why."""
    given = {**dataclasses.asdict(settings), "transport": asked, "device": device.type}
    answers = gather(group, device, (given, uuid.uuid4().hex))
    _validate([arguments for arguments, _ in answers])
    reason = "it was asked for"
    if asked != "collective":
        try:
            return connect(group, settings, device), "its kernels passed a trial on every rank"
        except Unavailable as error:
            if asked == "peer":
                raise RuntimeError(f"the peer transport cannot work: {error}") from None
            reason = str(error)
            if group.rank() == 0:
                _log.warning("anymoe: exchanging rows by the collective transport: %s", error)
    return Collective(group, settings, device, key=answers[0][1]), reason


def _validate(given: list[dict[str, Any]]) -> None:
    """Every rank judges every rank's arguments, so all raise or none does."""
    for rank, arguments in enumerate(given):
        for name, value in arguments.items():
            if repr(value) != repr(first := given[0][name]) and value != first:
                raise ValueError(f"{name} is {first!r} on rank 0 and {value!r} on rank {rank}, but must be the same")
    mine = given[0]
    wanted = {
        "max_rows": (mine["max_rows"] is None or _whole(mine["max_rows"], 0), "None or an integer of at least 0"),
        "width": (_whole(mine["width"], 1), "an integer of at least 1"),
        "extra_bytes": (_whole(mine["extra_bytes"], 0), "an integer of at least 0"),
        "dtype": (isinstance(mine["dtype"], torch.dtype), "a torch.dtype"),
        "timeout": (isinstance(mine["timeout"], int | float) and 0.001 <= mine["timeout"] <= 1e6, "0.001 to 1e6 s"),
        "transport": (mine["transport"] in ("auto", "peer", "collective"), "'auto', 'peer' or 'collective'"),
    }
    for name, (right, need) in wanted.items():
        if not right:
            raise ValueError(f"{name} is {mine[name]!r}, but must be {need}")


def _whole(value: Any, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least
