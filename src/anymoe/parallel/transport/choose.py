"""What a transport does, and how the ranks agree on one."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from anymoe.parallel.agreement import agree
from anymoe.parallel.transport.collective import Collective
from anymoe.parallel.transport.connect import Unavailable, connect
from anymoe.parallel.transport.headers import Settings

_log = logging.getLogger("anymoe")


class Transport(Protocol):
    name: str

    def move(
        self, tensors: Sequence[Tensor], splits: Tensor, rows: int | None, reverse: bool, raw: bool, place: int
    ) -> list[Tensor]:
        """The received tensors, `rows` long, and then their splits.

        `max_rows` limits the rows received or, in `reverse`, the rows sent. A result is zero past the received rows
        if `reverse` or `raw`. With `raw` the first tensor may have any width and dtype too, if the bytes fit.
        """

    def check(self) -> None: ...


def open_transport(
    group: dist.ProcessGroup, settings: Settings, device: torch.device, asked: str
) -> tuple[Transport, Collective, str]:
    """The transport that all ranks take; the collective one, through which hosts meet in any case; and the reason."""
    given = {**dataclasses.asdict(settings), "transport": asked, "device": device.type}
    agree(group, device, given, _problem(given))
    collective, reason = Collective(group, settings, device), "it was asked for"
    if asked != "collective":
        try:
            return connect(collective), collective, "its kernels passed a trial on every rank"
        except Unavailable as error:
            if asked == "peer":
                raise RuntimeError(f"the peer transport cannot work: {error}") from None
            reason = str(error)
            if group.rank() == 0:
                _log.warning("anymoe: exchanging rows by the collective transport: %s", error)
    return collective, collective, reason


def _problem(given: dict[str, Any]) -> str | None:
    wanted = {
        "max_rows": (given["max_rows"] is None or _whole(given["max_rows"], 0), "None or an integer of at least 0"),
        "width": (_whole(given["width"], 1), "an integer of at least 1"),
        "extra_bytes": (_whole(given["extra_bytes"], 0), "an integer of at least 0"),
        "dtype": (isinstance(given["dtype"], torch.dtype), "a torch.dtype"),
        "timeout": (isinstance(given["timeout"], int | float) and 0.001 <= given["timeout"] <= 1e6, "0.001 to 1e6 s"),
        "transport": (given["transport"] in ("auto", "peer", "collective"), "'auto', 'peer' or 'collective'"),
    }
    wrong = (f"{name} is {given[name]!r}, but must be {need}" for name, (right, need) in wanted.items() if not right)
    return next(wrong, None)


def _whole(value: Any, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least
