"""The way of each token to every rank that holds some of its experts, and of the rows that come back.

A rank is here what an expert is to `anymoe.experts`: the same sort, copy and sum serve both, so the sums are in fp32
and in a fixed order. n is the number of ranks, m the most visits that one token pays, and R the rows that this rank
receives. Under the peer transport R is the capacity, and the rows past those received are skipped.

Between machines there are two hops. A token goes once to each machine, to the rank that has its sender's place there.
That rank relays it within the machine, and sums what comes back.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anymoe.operands import Batch, Count
from anymoe.ops.backend import Backend, Step
from anymoe.parallel.link import Link
from anymoe.parallel.transfers import Transfer
from anymoe.parallel.transport.headers import digest
from anymoe.parallel.transport.places import Stage


class Route(NamedTuple):
    """Of one chunk of tokens."""

    inverse: Tensor  # int32 [T,m]: each visit's row among those sent, or -1
    sent: Tensor  # int64, rows by rank: [n] on the device under `peer`, and otherwise [hops,n] on the host
    received: Tensor
    relayed: Tensor | None  # with two hops, `inverse` for the second


class Arrivals(NamedTuple):
    """The tokens that came to this rank's experts."""

    rows: Tensor  # [R,H]
    weights: Tensor  # fp32 [R,k]
    ids: Tensor  # int32 [R,k], of this rank's experts. Other ranks' are outside [0, held)
    slots: int  # the ids that count; under `peer`, a bound on them
    route: Route


def _visits(
    run: Backend, ids: Tensor, weights: Tensor, held: int, counts: Tensor, slots: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The routing as it travels, and each visit's row. `counts` gets the rows for each place that holds `held`."""
    places = len(counts)
    visits, routing = run.pack_routing(ids, weights, held, places, slots)
    _, inverse, offsets, _ = run.sort(visits, places)
    torch.sub(offsets.narrow(0, 1, places), offsets.narrow(0, 0, places), out=counts)
    return routing, inverse


@Step
def _depart(
    run: Backend, x: Batch, ids: Batch, weights: Batch, held: int, ranks: int, relays: int, peer: bool, fp8: bool
) -> tuple[Tensor, ...]:
    """Each visit's row; what the others are told; and, by destination, the tokens, any scales and the routing.

    They are told the rows for each rank; unless under `peer`, the slots for each; and the rows for each of `relays`.
    """
    told = x.new_empty(ranks, dtype=torch.int64) if peer else x.new_zeros(2 * ranks + relays, dtype=torch.int64)
    slots = None if peer else told.narrow(0, ranks, ranks)
    routing, inverse = _visits(run, ids, weights, held, told.narrow(0, 0, ranks), slots)
    if relays:
        _, inverse = _visits(run, ids, weights, held * ranks // relays, told.narrow(0, 2 * ranks, relays))
    tokens = [x]
    if fp8:
        values, scales, _ = run.quantize_rows(x, run.fp8_dtypes()[0])
        tokens = [values.view(torch.uint8), scales.unflatten(0, (x.shape[0], 1))]
    return inverse, told, *[run.spread(tensor, inverse) for tensor in (*tokens, routing)]


@Step
def _relay(run: Backend, routing: Batch, first: int, held: int, ranks: int) -> Tensor:
    """Each visit's row, for the machine whose `ranks` hold the experts from `first` on."""
    visits, _ = run.pack_routing(*run.unpack_routing(routing, None, first), held, ranks, None)
    return run.sort(visits, ranks).inverse


@Step
def _arrive(run: Backend, routing: Batch, received: Tensor | None, first: int) -> tuple[Tensor, Tensor]:
    return run.unpack_routing(routing, received, first)


@Step
def _dequantize(run: Backend, values: Batch, scales: Batch, each: Batch, rows: Batch) -> Tensor:
    """Quantizing these rows again gives the same bytes and scales, so the first product is that of one process."""
    return run.combine(values.view(run.fp8_dtypes()[0]), each, scales, rows)


@Step
def _spread(run: Backend, x: Batch, inverse: Batch, count: Count | None, divisor: int) -> Tensor:
    return run.spread(x if divisor == 1 else torch.div(x, divisor, out=x.new_empty(x.shape)), inverse, count)


@Step
def _sum(run: Backend, rows: Batch, inverse: Batch, factor: int, out: Batch | None) -> Tensor:
    factors = None if factor == 1 else rows.new_empty(inverse.shape, dtype=torch.float32).fill_(factor)
    return run.combine(rows, inverse, factors, out)


def cut(tensor: Tensor | None, sizes: list[int]) -> list[Any]:
    return [tensor] * len(sizes) if tensor is None or len(sizes) == 1 else list(tensor.split(sizes))


class Dispatch:
    """Starts to send x [T,H], in `chunks`, to the ranks that ids [T,k] names. One exchange of counts serves all chunks.

    Args:
        held: how many experts each rank holds, or the first one if they differ.
        wants: whether this rank needs gradients. The layer's `trains` then says whether any does.
        fp8: the tokens travel in FP8, with a scale each.
        beside: the caller has something to do before it waits.
        slot_work: the multiply-adds of one slot in the experts' last product, if that can be cut by columns.

    Attributes:
        rows: [R,H], those of all chunks, once each has been waited for.
        last_work: that product's multiply-adds for the last chunk, as a mean that all ranks agree on. 0 under `peer`.
    """

    def __init__(
        self,
        link: Link,
        tag: Tensor,
        tokens: tuple[Tensor, Tensor, Tensor],
        held: int,
        wants: bool,
        fp8: bool,
        chunks: int = 1,
        beside: bool = False,
        slot_work: int = 0,
    ) -> None:
        (x, ids, _), self.link, self.tag, self.held = tokens, link, tag, held
        parts = [tokens] if chunks == 1 else zip(*(tensor.tensor_split(chunks) for tensor in tokens), strict=True)
        departures = [_depart(*part, held, link.size, link.relays, link.peer, fp8) for part in parts]
        _meet(link, tag, digest(x.dtype, x.shape[1], ids.shape[1], fp8, chunks, slot_work), wants)
        self.last_work = 0
        if link.peer:
            counts: list[Any] = [(departures[0][1], None, link.capacity, (link.capacity or 0) * ids.shape[1])]
        else:
            counts, last_slots = _agree(link, [told for _, told, *_ in departures])
            self.last_work = slot_work * last_slots
        sizes = [rows for *_, rows, _ in counts]
        self.rows: Any = x.new_empty(sum(sizes), x.shape[1]) if fp8 or chunks > 1 else None
        targets = cut(self.rows, sizes)
        self.pending = []
        for (inverse, _, *outgoing), (sent, received, _, slots), rows in zip(departures, counts, targets, strict=True):
            route = Route(inverse, sent, received, None)
            work = functools.partial(_send_tokens, link, tag, outgoing, route, held, None if fp8 else rows)
            self.pending.append((link.lane.start(work, beside or chunks > 1), slots, rows if fp8 else None))

    def wait(self) -> Arrivals:
        """For the next chunk."""
        link, (transfer, slots, dequantized) = self.link, self.pending.pop(0)
        (rows, *scales, routing), route = transfer.wait()
        if dequantized is not None:
            each = torch.arange(len(rows), dtype=torch.int32, device=rows.device)[:, None]
            rows = _dequantize(rows, *scales, each, dequantized)
        ids, weights = _arrive(routing, route.received if link.peer else None, link.rank * self.held)
        self.rows = rows if self.rows is None else self.rows
        return Arrivals(rows, weights, ids, slots, route)


def _meet(link: Link, tag: Tensor, form: int, wants: bool) -> None:
    """Under `peer` the devices compare places, so there the hosts meet only in a layer's first call."""
    layer = link.layers.get(tag.data_ptr())
    if link.peer and (layer is None or layer.trains is not None):
        return
    table = link.meet(tag, Stage.DISPATCH, form, wants)
    for rank, (theirs, _) in enumerate(table):
        if theirs != table[0][0]:
            raise ValueError(
                f"ranks 0 and {rank} give the experts different dtypes, widths or numbers of choices, or have set "
                "different precisions, activations or dropouts"
            )
    if layer is not None:
        layer.trains = any(theirs for _, theirs in table)


def _agree(link: Link, told: list[Tensor]) -> tuple[list[tuple[Tensor, Tensor, int, int]], int]:
    """The layer's one wait. For each chunk: the splits to send and to receive, and the rows and slots that arrive.

    Then the slots of the last chunk that an average rank gets.
    """
    table, n, width = link.hosts.tell(told[0] if len(told) == 1 else torch.cat(told)), link.size, len(told[0])
    starts = range(0, len(table[0]), width)
    for rank in range(n) if link.capacity is not None else ():
        if (tokens := sum(row[start + rank] for row in table for start in starts)) > (link.capacity or 0):
            raise link.overflow(rank, tokens)
    counts = []
    for chunk in ([row[start : start + width] for row in table] for start in starts):
        sent, received = _two_hops(link, chunk) if link.relays else _one_hop(link, chunk)
        splits = [torch.tensor(hops, device="cpu") for hops in (sent, received)]
        counts.append((splits[0], splits[1], sum(received[-1]), sum(row[n + link.rank] for row in chunk)))
    return counts, sum(sum(row[n : 2 * n]) for row in chunk) // n


def _one_hop(link: Link, table: list[list[int]]) -> tuple[list[list[int]], list[list[int]]]:
    return [table[link.rank][: link.size]], [[row[link.rank] for row in table]]


def _two_hops(link: Link, table: list[list[int]]) -> tuple[list[list[int]], list[list[int]]]:
    """A relay passes on to a rank all that is sent there from the relay's place in any machine."""
    n, me, size = link.size, link.rank, link.size // link.relays
    (machine, place), (sent, received) = divmod(me, size), ([[0] * n, [0] * n] for _ in range(2))
    for far, rank in enumerate(range(place, n, size)):
        sent[0][rank], received[0][rank] = table[me][2 * n + far], table[rank][2 * n + machine]
    for near, rank in enumerate(range(machine * size, (machine + 1) * size)):
        sent[1][rank] = sum(row[rank] for row in table[place::size])
        received[1][rank] = sum(row[me] for row in table[near::size])
    return sent, received


def _send_tokens(
    link: Link, tag: Tensor, tensors: list[Tensor], route: Route, held: int, into: Tensor | None
) -> tuple[list[Tensor], Route]:
    """The routing comes last, and completes the route."""
    if link.peer:
        *tensors, received = link.move(tag, Stage.DISPATCH, tensors, route.sent, link.capacity, False)
        return tensors, route._replace(received=received)
    if link.relays:
        tensors, size = _first_hop(link, tensors, route), link.size // link.relays
        route = route._replace(relayed=_relay(tensors[-1], link.rank // size * size * held, held, size))
    return _last_hop(link, tensors, route, into), route


def _first_hop(link: Link, tensors: list[Tensor], route: Route) -> list[Tensor]:
    return link.carry(tensors, route.sent[0].tolist(), route.received[0].tolist())


def _last_hop(link: Link, tensors: list[Tensor], route: Route, into: Tensor | None) -> list[Tensor]:
    sent, received = route.sent.tolist()[-1], route.received.tolist()[-1]
    if link.relays:
        tensors = [_spread(tensor, route.relayed, sum(sent), 1) for tensor in tensors]
    return link.carry(tensors, sent, received, into=into)


class Gradients:
    """Starts the results' gradient [T,H], over `divisor`, on the tokens' way. `sizes` are the chunks' R.

    Attributes:
        rows: as `Dispatch` has them.
    """

    def __init__(
        self, link: Link, tag: Tensor, grad: Tensor, routes: list[Route], sizes: list[int], divisor: int, beside: bool
    ) -> None:
        self.link, self.tag, self.divisor, many = link, tag, divisor, len(routes) > 1
        parts = cut(grad, [len(route.inverse) for route in routes])
        outgoing = [[_spread(part, route.inverse, None, divisor)] for part, route in zip(parts, routes, strict=True)]
        self.rows: Any = grad.new_empty(sum(sizes), grad.shape[1]) if many else None
        if not link.peer:
            link.meet(tag, Stage.COMBINE_BACKWARD)
        legs = zip(outgoing, routes, sizes, cut(self.rows, sizes), strict=True)
        self.pending = [link.lane.start(functools.partial(_send, link, tag, *leg), beside or many) for leg in legs]

    def wait(self) -> Tensor:
        """For the next chunk."""
        rows = self.pending.pop(0).wait()
        self.rows = rows if self.rows is None else self.rows
        return rows


def _send(link: Link, tag: Tensor, tensors: list[Tensor], route: Route, rows: int, into: Tensor | None) -> Tensor:
    if link.peer:
        return link.move(tag, Stage.COMBINE_BACKWARD, tensors, route.sent, rows, False)[0]
    return _last_hop(link, _first_hop(link, tensors, route) if link.relays else tensors, route, into)[0]


class Combine:
    """Brings rows back a part at a time, and sums each token's over the ranks that it visited, times `factor`."""

    def __init__(self, link: Link, tag: Tensor, stage: Stage, factor: int = 1) -> None:
        self.link, self.tag, self.stage, self.factor = link, tag, stage, factor
        self.pending: list[tuple[Transfer, Tensor, int, int]] = []  # with the first token and column of each
        self.tokens = 0
        self.widths: list[int] = []

    def start(self, tensors: list[Tensor], route: Route, beside: bool = False, column: int = 0) -> None:
        """Each tensor is [R,...] of the next chunk or, from `column` on, further columns of the same chunk."""
        if not self.link.peer:
            self.link.meet(self.tag, self.stage)
        work = functools.partial(_bring_back, self.link, self.tag, self.stage, tensors, route)
        self.tokens += 0 if column else len(route.inverse)
        self.widths = [column + tensor.shape[1] for tensor in tensors]
        first = self.tokens - len(route.inverse)
        self.pending.append((self.link.lane.start(work, beside), route.inverse, first, column))

    def wait(self) -> list[Tensor]:
        """Each as [T,...], for all parts."""
        whole, sums = len(self.pending) == 1, list[Tensor]()
        while self.pending:
            transfer, inverse, first, column = self.pending.pop(0)
            tensors = transfer.wait()
            sums = sums or [rows.new_empty(self.tokens, n) for rows, n in zip(tensors, self.widths, strict=True)]
            for rows, total in zip(tensors, sums, strict=True):
                part = total if whole else total[first : first + len(inverse), column : column + rows.shape[1]]
                _sum(rows, inverse, self.factor, part)
        return sums


def _bring_back(link: Link, tag: Tensor, stage: Stage, tensors: list[Tensor], route: Route) -> list[Tensor]:
    """A skipped visit indexes a row, so there is at least one."""
    if link.peer:
        return link.move(tag, stage, tensors, route.received, route.inverse.numel(), True)[:-1]
    sent, received = route.sent.tolist(), route.received.tolist()
    if link.relays:
        tensors = [_sum(rows, route.relayed, 1, None) for rows in link.carry(tensors, received[1], sent[1], least=1)]
    return link.carry(tensors, received[0], sent[0], least=1)
