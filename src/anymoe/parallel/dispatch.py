"""Sends each token once to every rank that holds some of its experts, and sums the rows that come back.

A rank is to these operators what an expert is to `anymoe.experts`: the same sort, copy and sum serve both, so the sums
are in fp32 and in a fixed order. n is the number of ranks, m = min(k, n) the most that one token visits, and R the rows
that this rank receives. Under the peer transport R is the capacity, and the rows past those received are skipped.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anymoe.operands import Batch
from anymoe.ops.arguments import MOST_ROWS
from anymoe.ops.backend import Backend, Step
from anymoe.ops.custom import trains
from anymoe.parallel.link import LINKS, Layer, Link
from anymoe.parallel.ordering import collective_op, keep_order
from anymoe.parallel.transport.headers import digest
from anymoe.parallel.transport.places import Stage
from anymoe.private.torch import assume


class Arrivals(NamedTuple):
    """The tokens that came to this rank's experts, and the way back."""

    rows: Tensor  # [R,H]
    weights: Tensor  # fp32 [R,k]
    ids: Tensor  # int32 [R,k], of this rank's experts. Other ranks' are outside [0, experts)
    slots: Tensor  # [S,0], where S is no less than the ids that count: a size that a compiler can follow
    inverse: Tensor  # int32 [T,m]: each visit's row among those sent, or -1
    sent: Tensor  # int64 [n], rows by rank. The collective transport keeps these two on the host
    received: Tensor


def dispatch(
    layer: Layer, x: Tensor, ids: Tensor, weights: Tensor, experts: int, learns: bool = False, divisor: int = 1
) -> Arrivals:
    """Sends x [T,H] to the ranks that ids [T,k] names. If one rank wants gradients, the frozen ones join its backward.

    Args:
        experts: how many each rank holds.
        learns: whether this rank's experts need gradients.
        divisor: of the gradients between here and `combine`, which takes it too. Those of x and `weights` are
            multiplied back, which is cheaper than a pass over the experts' gradients.
    """
    link, wants = layer.link, learns or trains((x, weights))
    # Uncompiled, a rank that wants nothing may hear in this very call whether others do.
    anchor = link.anchor if wants or layer.trains or not torch.compiler.is_compiling() else None
    arrivals = Arrivals(*_dispatch(x, weights, anchor, ids, layer.tag, experts, wants, link.name, divisor))
    if not (wants or layer.trains):
        arrivals = arrivals._replace(rows=arrivals.rows.detach(), weights=arrivals.weights.detach())
    if torch.compiler.is_compiling():
        keep_order()
        assume(arrivals.ids.numel() <= MOST_ROWS)  # it cannot know R, and `experts` will ask
    return arrivals


def combine(layer: Layer, results: Tensor, inverse: Tensor, sent: Tensor, received: Tensor, divisor: int = 1) -> Tensor:
    """[R,H] -> [T,H]: each token's sum over the ranks that it visited."""
    return _combine(results, inverse, sent, received, layer.tag, layer.link.name, divisor)[0]


@Step
def _depart(
    run: Backend, x: Batch, ids: Batch, weights: Batch, held: int, ranks: int, counts_slots: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The tokens and their routing by destination, each visit's row, and the rows for each rank.

    If it `counts_slots`, the slots for each rank follow the last.
    """
    told = x.new_zeros(2 * ranks, dtype=torch.int64) if counts_slots else x.new_empty(ranks, dtype=torch.int64)
    slots = told.narrow(0, ranks, ranks) if counts_slots else None
    visits, routing = run.pack_routing(ids, weights, held, ranks, slots)
    _, inverse, offsets, _ = run.sort(visits, ranks)
    torch.sub(offsets.narrow(0, 1, ranks), offsets.narrow(0, 0, ranks), out=told.narrow(0, 0, ranks))
    return run.spread(x, inverse), run.spread(routing, inverse), inverse, told


@Step
def _arrive(run: Backend, routing: Batch, received: Tensor | None, first: int) -> tuple[Tensor, Tensor]:
    return run.unpack_routing(routing, received, first)


@Step
def _spread(run: Backend, x: Batch, inverse: Batch, divisor: int) -> Tensor:
    return run.spread(x if divisor == 1 else torch.div(x, divisor, out=x.new_empty(x.shape)), inverse)


@Step
def _sum(run: Backend, rows: Batch, inverse: Batch, factor: int) -> Tensor:
    factors = None if factor == 1 else rows.new_empty(inverse.shape, dtype=torch.float32).fill_(factor)
    return run.combine(rows, inverse, factors)


def _meet(link: Link, tag: Tensor, x: Tensor, top_k: int, wants: bool) -> None:
    """Under `peer` the devices compare places, so there the hosts meet only in a layer's first call."""
    layer = link.layers.get(tag.data_ptr())
    if link.peer and (layer is None or layer.trains is not None):
        return
    table = link.meet(tag, Stage.DISPATCH, digest(x.dtype, x.shape[1], top_k), wants)
    for rank, (form, _) in enumerate(table):
        if form != table[0][0]:
            raise ValueError(f"ranks 0 and {rank} give the experts different dtypes, widths or numbers of choices")
    if layer is not None:
        layer.trains = any(theirs for _, theirs in table)


def _agree(link: Link, counts: Tensor) -> tuple[list[int], list[int], int]:
    """The rows to send and to receive, and the slots that those fill. This is the layer's one wait for the device."""
    table, n = link.hosts.tell(counts), link.size
    for rank in range(n):
        if link.capacity is not None and (tokens := sum(row[rank] for row in table)) > link.capacity:
            raise link.overflow(rank, tokens)
    return table[link.rank][:n], [row[link.rank] for row in table], sum(row[n + link.rank] for row in table)


@collective_op("dispatch")
def _dispatch(
    x: Tensor,
    weights: Tensor,
    anchor: Tensor | None,
    ids: Tensor,
    tag: Tensor,
    experts: int,
    wants: bool,
    name: str,
    divisor: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The fields of `Arrivals`."""
    link, top_k = LINKS[name], ids.shape[1]
    *outgoing, inverse, sent = _depart(x, ids, weights, experts, link.size, not link.peer)
    _meet(link, tag, x, top_k, wants)
    if link.peer:
        rows, routing, received = link.move(tag, Stage.DISPATCH, outgoing, sent, link.capacity, False)
        (ids, weights), slots = _arrive(routing, received, link.rank * experts), len(rows) * top_k
    else:
        leaving, coming, slots = _agree(link, sent)
        rows, routing = link.carry(outgoing, leaving, coming)
        ids, weights = _arrive(routing, None, link.rank * experts)
        sent, received = (torch.tensor(count, device="cpu") for count in (leaving, coming))
    return rows, weights, ids, x.new_empty(slots, 0), inverse, sent, received


@_dispatch.register_fake
def _(x: Tensor, weights: Tensor, anchor: Any, ids: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    link, (tokens, top_k), unknown = LINKS[rest[-2]], ids.shape, torch.library.get_ctx().new_dynamic_size
    rows, slots = (link.capacity, link.capacity * top_k) if link.peer and link.capacity else (unknown(), unknown())
    return (
        x.new_empty(rows, x.shape[1]),
        x.new_empty(rows, top_k, dtype=torch.float32),
        x.new_empty(rows, top_k, dtype=torch.int32),
        x.new_empty(slots, 0),
        x.new_empty(tokens, min(top_k, link.size), dtype=torch.int32),
        *(x.new_empty(link.size, dtype=torch.int64, device=x.device if link.peer else "cpu") for _ in range(2)),
    )


def _bring_back(
    tensors: list[Tensor],
    inverse: Tensor,
    sent: Tensor,
    received: Tensor,
    tag: Tensor,
    name: str,
    stage: Stage,
    factor: int,
) -> list[Tensor]:
    """[R,...] -> [T,...]: each token's sum over the ranks that it visited, times `factor`."""
    link = LINKS[name]
    if link.peer:
        *tensors, _ = link.move(tag, stage, tensors, received, inverse.numel(), True)
    else:
        link.meet(tag, stage)
        tensors = link.carry(tensors, received.tolist(), sent.tolist(), least=1)  # a skipped visit indexes a row
    return [_sum(rows, inverse, factor) for rows in tensors]


@collective_op("dispatch_backward")
def _dispatch_backward(
    grad: Tensor,
    grad_weights: Tensor,
    inverse: Tensor,
    sent: Tensor,
    received: Tensor,
    tag: Tensor,
    name: str,
    divisor: int,
) -> tuple[Tensor, Tensor]:
    grad, grad_weights = _bring_back(
        [grad, grad_weights], inverse, sent, received, tag, name, Stage.DISPATCH_BACKWARD, divisor
    )
    return grad, grad_weights


@_dispatch_backward.register_fake
def _(grad: Tensor, grad_weights: Tensor, inverse: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(rows.new_empty(inverse.shape[0], rows.shape[1]) for rows in (grad, grad_weights))


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.link, ctx.tag, ctx.divisor = LINKS[inputs[-2]], inputs[4], inputs[-1]
    ctx.save_for_backward(*output[-3:])
    ctx.mark_non_differentiable(output[3])
    ctx.set_materialize_grads(False)  # which would fill zeros for all the integers too
    ctx.forms = [(tensor.shape, tensor.dtype) for tensor in output[:2]]


def _differentiate_dispatch(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    route = ctx.saved_tensors
    pairs = zip(grads, ctx.forms, strict=False)
    given = [route[0].new_zeros(shape, dtype=dtype) if grad is None else grad for grad, (shape, dtype) in pairs]
    return *_dispatch_backward(*given, *route, ctx.tag, ctx.link.name, ctx.divisor), *[None] * 7


_dispatch.register_autograd(_differentiate_dispatch, setup_context=_save_dispatch)


@collective_op("combine")
def _combine(
    rows: Tensor, inverse: Tensor, sent: Tensor, received: Tensor, tag: Tensor, name: str, divisor: int
) -> tuple[Tensor, Tensor]:
    """The sums, and an empty receipt that backward asks for.

    The receipt makes every rank repeat this exchange in a checkpoint. Otherwise a compiler decides for each rank, and
    one that has no tokens, or that has fallen back to running uncompiled, decides differently.
    """
    return _bring_back([rows], inverse, sent, received, tag, name, Stage.COMBINE, 1)[0], inverse.new_empty(0)


@_combine.register_fake
def _(rows: Tensor, inverse: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return rows.new_empty(inverse.shape[0], rows.shape[1]), inverse.new_empty(0)


@collective_op("combine_backward")
def _combine_backward(
    grad: Tensor,
    receipt: Tensor,
    inverse: Tensor,
    sent: Tensor,
    received: Tensor,
    tag: Tensor,
    name: str,
    divisor: int,
    rows: int,
) -> Tensor:
    link = LINKS[name]
    outgoing = [_spread(grad, inverse, divisor)]
    if link.peer:
        return link.move(tag, Stage.COMBINE_BACKWARD, outgoing, sent, rows, False)[0]
    link.meet(tag, Stage.COMBINE_BACKWARD)
    return link.carry(outgoing, sent.tolist(), received.tolist())[0]


@_combine_backward.register_fake
def _(grad: Tensor, *rest: Any) -> Tensor:
    return grad.new_empty(rest[-1], grad.shape[1])


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    rows, *route, ctx.tag, name, ctx.divisor = inputs
    ctx.link, ctx.rows = LINKS[name], rows.shape[0]
    ctx.save_for_backward(output[1], *route)


def _differentiate_combine(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    return _combine_backward(grad, *ctx.saved_tensors, ctx.tag, ctx.link.name, ctx.divisor, ctx.rows), *[None] * 6


_combine.register_autograd(_differentiate_combine, setup_context=_save_combine)
