"""The ranks that exchange rows, and the layers that do so through them."""

import dataclasses
import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anymoe.parallel.agreement import gather
from anymoe.parallel.transfers import Lane
from anymoe.parallel.transport.choose import open_transport
from anymoe.parallel.transport.headers import DEFAULT_TIMEOUT, Settings, row_bytes
from anymoe.parallel.transport.places import Stage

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


@dataclasses.dataclass(eq=False)
class Layer:
    """One user of a link."""

    link: "Link"
    number: int
    tag: Tensor  # the number on the device, as operators take it: an integer would have each layer compiled anew
    module: Callable[[], Any] | None = None  # a weak reference
    trains: bool | None = None  # whether some rank wanted gradients when the hosts last met at its dispatch


class Link:
    """One transport, and so one buffer, for any number of layers.

    Attributes:
        relays: the number of machines if tokens take two hops, and otherwise 0.
        chunks: that a call's tokens are cut into.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        settings: Settings,
        transport: str,
        machines: int = 1,
        chunks: int = 1,
    ) -> None:
        self.transport: Any
        self.transport, self.hosts, self.reason = open_transport(group, settings, device, transport)
        self.device, self.layers = device, weakref.WeakValueDictionary[int, Layer]()  # by the address of the tag
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.capacity, self.peer, self.row_bytes = settings.max_rows, self.transport.name == "peer", settings.row_bytes
        self.relays, self.chunks = machines if 1 < machines < self.size and not self.peer else 0, chunks
        self.lane = Lane(device, self.size, machines)
        # As a number, it would give ranks different compiled graphs, with their sums in different orders.
        with torch.inference_mode(False):
            self.is_first = torch.full((), self.rank == 0, device=device)
            self.anchor = torch.empty(0, device=device, requires_grad=True)  # brings a rank into a backward exchange
        self.name = f"link{next(_numbers)}"  # the same from run to run, as the compiler's cache wants it
        LINKS[self.name] = self

    def add_layer(self, name: str) -> Layer:
        """Every rank adds the same layers in the same order. The caller keeps the result."""
        number = self.hosts.places.add(name)
        with torch.inference_mode(False):
            layer = Layer(self, number, torch.tensor([number], device=self.device))
        self.layers[layer.tag.data_ptr()] = layer
        return layer

    def meet(self, tag: Tensor, stage: Stage, first: int = 0, second: int = 0) -> list[list[int]]:
        """As `Collective.meet`. A compiler's CUDA graph may hand over a copy of the tag, which names no layer."""
        layer = self.layers.get(tag.data_ptr())
        if self.peer:
            self._call_at(tag, stage)
        place = stage + (0 if layer is None else layer.number)
        return self.hosts.meet(place, first, second, self.transport if self.peer else None)

    def _call_at(self, tag: Tensor, stage: Stage) -> None:
        """A peer exchange of no rows, in which the devices compare places and sketches."""
        self.move(tag, stage, [tag.new_empty(0, 1)], tag.new_zeros(self.size), 0, False)

    def move(
        self, tag: Tensor, stage: Stage, tensors: list[Tensor], splits: Tensor, rows: int | None, reverse: bool
    ) -> list[Tensor]:
        """Over the peer transport: the tensors, unwritten past the rows received, and then the splits of those."""
        if (needed := sum(map(row_bytes, tensors))) > self.row_bytes:
            raise ValueError(
                f"a token and its routing take {needed} bytes, but the peer buffer holds {self.row_bytes} a row: "
                "cast the model before shard_experts"
            )
        return self.transport.move(tensors, splits, rows, reverse, True, int(stage), tag, zero=False)

    def gather(self, tag: Tensor, stage: Stage, rows: Tensor) -> Tensor:
        """Over the peer transport: [ranks, rows, width], every rank's."""
        splits = rows.new_full((self.size,), len(rows), dtype=torch.int64)
        table, _ = self.move(tag, stage, [rows.repeat(self.size, 1)], splits, len(rows) * self.size, False)
        return table.view(self.size, *rows.shape)

    def line_up(self, tag: Tensor, wait: bool) -> None:
        """Goes before another kind of collective, in which ranks that are out of step would hang or abort.

        Unless it may `wait`, the peer transport leaves a fault for later.
        """
        if self.peer and wait:
            self._call_at(tag, Stage.COMPARISON)
            self.check()
        else:
            self.meet(tag, Stage.COMPARISON)

    def spoil(self, total: Tensor) -> Tensor:
        """Makes another collective's result NaN, as the peer transport's own are, if that has a fault."""
        return total.masked_fill_(self.transport.buffers.state[1] != 0, torch.nan) if self.peer else total

    def carry(
        self, tensors: list[Tensor], sent: list[int], received: list[int], least: int = 0, into: Tensor | None = None
    ) -> list[Tensor]:
        """Over the collective transport: the rows received, padded to `least`, the first tensor's `into` that.

        The GPU may be idle, so it is brief.
        """
        rows, total, results = sum(sent), sum(received), list[Tensor]()
        for tensor in tensors:
            results.append(tensor.new_empty(max(total, least), tensor.shape[1]) if results or into is None else into)
            target = results[-1] if total >= least else results[-1][:total]
            source = tensor if len(tensor) == rows else tensor[:rows]
            self.hosts.all_to_all(target, source.contiguous(), received, sent, blocks=False)
        return results

    def check(self) -> None:
        self.hosts.check()  # first: the device may still be waiting for a rank that the hosts know to be lost
        self.transport.check()

    def overflow(self, rank: int, tokens: int) -> ValueError:
        return ValueError(_OVERFLOW.format(rank=rank, rows=tokens, most=self.capacity))


def count_machines(group: dist.ProcessGroup, device: torch.device) -> int:
    """As torchrun has numbered them. Unless each has as many ranks, next to each other, every rank counts as one."""
    nodes = gather(group, device, os.environ.get("GROUP_RANK"))
    runs = [len(list(ranks)) for _, ranks in itertools.groupby(nodes)]
    return len(runs) if len(set(runs)) == 1 and len(runs) == len(set(nodes)) else len(nodes)


def link_for_tokens(
    group: dist.ProcessGroup,
    device: torch.device,
    width: int,
    dtype: torch.dtype,
    transport: str,
    capacity: int | None,
    timeout: float = DEFAULT_TIMEOUT,
    machines: int = 1,
    chunks: int = 1,
) -> Link:
    """For sharded experts. `width` and `dtype` are of the widest token."""
    # Without a capacity, fixed buffers could overflow, and nobody has asked for them.
    if transport == "auto" and (capacity is None or machines > 1 or chunks > 1):
        transport = "collective"
    if capacity is None and transport == "peer":
        capacity = DEFAULT_CAPACITY
    settings = Settings(capacity, width, dtype, _ROUTING_BYTES, timeout, _OVERFLOW)
    return Link(group, device, settings, transport, machines, chunks)
