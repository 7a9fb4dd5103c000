"""Where in a program an exchange is: its layer, and its stage in that. All ranks must be at the same place."""

import datetime
import logging
import uuid
import weakref
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist

from anymoe.parallel.agreement import gather

_CONNECTING = datetime.timedelta(seconds=60)


class Stage(IntEnum):
    """A place is a stage plus a layer's number from `Places.add`."""

    CALL = 0
    DISPATCH = 1
    COMBINE = 2
    COMBINE_BACKWARD = 3
    DISPATCH_BACKWARD = 4
    SUM = 5
    SUM_BACKWARD = 6
    COMPARISON = 7  # of what the ranks must hold alike


class Places:
    """A process group's layers, which all its ranks add in the same order, and a line between the ranks' hosts.

    Over that line, a gloo group of its own, hosts compare places without waiting for their devices. It is None where
    gloo cannot connect the machines.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.names = ["a layer"]  # the first stands for one whose number is not at hand
        store = dist.PrefixStore(gather(group, device, uuid.uuid4().hex)[0], group.get_group_store())
        self.boards: dict[torch.device, Any] = {}  # the peer transports'
        self.line: Any = None
        try:
            line, failure = dist.ProcessGroupGloo(store, group.rank(), group.size(), _CONNECTING), None
        except RuntimeError as error:
            failure = str(error)
        if not (failure := next(filter(None, gather(group, device, failure)), None)):
            self.line = line
        elif group.rank() == 0:
            logging.getLogger("anymoe").warning(
                "anymoe: gloo cannot connect the ranks, so each exchange by the collective transport will wait for the "
                "device. Try setting GLOO_SOCKET_IFNAME: %s",
                failure,
            )

    def add(self, name: str) -> int:
        self.names.append(name)
        return len(Stage) * (len(self.names) - 1)

    def compare(self, places: Sequence[int]) -> None:
        """Raises unless the ranks' places are the same."""
        known = [(rank, place) for rank, place in enumerate(places) if place >= len(Stage)]
        for first, *others in filter(None, (known, [(rank, place % len(Stage)) for rank, place in enumerate(places)])):
            for rank in (rank for rank, place in others if place != first[1]):
                raise self.mismatch(*((one, places[one]) for one in (first[0], rank)))

    def mismatch(self, first: tuple[int, int], second: tuple[int, int]) -> ValueError:
        """The error for two ranks, each given with its place."""
        where = " and ".join(f"rank {rank} is in {self._describe(place)}" for rank, place in (first, second))
        return ValueError(
            f"ranks {first[0]} and {second[0]} are in different exchanges: {where}, but all must run the same layers "
            "in the same order, forward and backward"
        )

    def _describe(self, place: int) -> str:
        layer, stage = divmod(place, len(Stage))
        name = self.names[layer] if layer < len(self.names) else self.names[0]
        return f"the {Stage(stage).name.lower().replace('_', ' ')} of {name}"


_PLACES: weakref.WeakKeyDictionary[dist.ProcessGroup, Places] = weakref.WeakKeyDictionary()


def places_of(group: dist.ProcessGroup, device: torch.device) -> Places:
    """The same for all of a group's transports, so that they meet each other. Every rank calls it."""
    if not all(gather(group, device, group in _PLACES)):
        _PLACES[group] = Places(group, device)
    return _PLACES[group]


def forget_places(group: dist.ProcessGroup) -> None:
    """After a fault that leaves the line or a board unfit for use."""
    _PLACES.pop(group, None)
