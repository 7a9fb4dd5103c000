"""The ranks that share a model's experts, and what its layers send between them."""

import itertools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anymoe.parallel.transport.choose import open_transport
from anymoe.parallel.transport.headers import DEFAULT_TIMEOUT, Settings, row_bytes

DEFAULT_CAPACITY = 32_768
_ROUTING_BYTES = 8 * 64  # an id and a weight for each of a token's choices
_OVERFLOW = (
    "rank {rank} would receive {rows} tokens, but capacity is {most}: give shard_experts a larger one, or "
    "transport='collective' and none"
)
_numbers = itertools.count()

# Operators take no objects, so they are given a name to look up.
LINKS: weakref.WeakValueDictionary[str, "Link"] = weakref.WeakValueDictionary()


def check_capacity(capacity: int | None) -> None:
    if capacity is not None and (type(capacity) is not int or capacity < 1):
        raise ValueError(f"capacity is {capacity!r}, but must be a positive integer or None")


class Link:
    """One transport, and so one buffer, for all layers. `width` and `dtype` are of the widest token."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        width: int,
        dtype: torch.dtype,
        transport: str,
        capacity: int | None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        if capacity is None and transport == "auto":  # fixed buffers could overflow, and nobody has asked for them
            transport = "collective"
        if capacity is None and transport == "peer":
            capacity = DEFAULT_CAPACITY
        settings = Settings(capacity, width, dtype, _ROUTING_BYTES, timeout, _OVERFLOW)
        self.transport: Any = open_transport(group, settings, device, transport)[0]
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.capacity, self.peer, self.row_bytes = capacity, self.transport.name == "peer", settings.row_bytes
        # As a number, it would give ranks different compiled graphs, with their sums in different orders.
        self.is_first = torch.full((), self.rank == 0, device=device)
        self.name = f"link{next(_numbers)}"
        LINKS[self.name] = self

    def move(self, tensors: list[Tensor], splits: Tensor, rows: int | None, reverse: bool) -> list[Tensor]:
        """Over the peer transport: the tensors, unwritten past the rows received, and then the splits of those."""
        if (needed := sum(map(row_bytes, tensors))) > self.row_bytes:
            raise ValueError(
                f"a token and its routing take {needed} bytes, but the peer buffer holds {self.row_bytes} a row: "
                "cast the model before shard_experts"
            )
        return self.transport.move(tensors, splits, rows, reverse, True, zero=False)

    def carry(self, tensors: list[Tensor], sent: list[int], received: list[int], least: int = 0) -> list[Tensor]:
        """Over the collective transport: the rows received, padded to `least`. The GPU may be idle, so it is brief."""
        rows, total, results = sum(sent), sum(received), []
        for tensor in tensors:
            results.append(tensor.new_empty(max(total, least), tensor.shape[1]))
            target = results[-1] if total >= least else results[-1][:total]
            self.transport.all_to_all(
                target, (tensor if len(tensor) == rows else tensor[:rows]).contiguous(), received, sent, blocks=False
            )
        return results

    def check(self) -> None:
        self.transport.check()

    def overflow(self, rank: int, tokens: int) -> ValueError:
        return ValueError(_OVERFLOW.format(rank=rank, rows=tokens, most=self.capacity))
