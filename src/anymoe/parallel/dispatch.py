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
from anymoe.parallel.link import LINKS, Link
from anymoe.parallel.ordering import collective_op, keep_order
from anymoe.parallel.transport.headers import digest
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
    link: Link, x: Tensor, ids: Tensor, weights: Tensor, experts: int, anchor: Tensor | None = None, divisor: int = 1
) -> Arrivals:
    """Sends x [T,H] to the ranks that ids [T,k] names.

    Args:
        experts: how many each rank holds.
        anchor: a weight. If it needs a gradient, this rank joins the backward exchange whatever its tokens need.
        divisor: of the gradients between here and `collect`, which takes it too. Those of x and `weights` are
            multiplied back, which is cheaper than a pass over the experts' gradients.
    """
    arrivals = Arrivals(*_dispatch(x, weights, anchor, ids, experts, link.name, divisor))
    if torch.compiler.is_compiling():
        keep_order()
        assume(arrivals.ids.numel() <= MOST_ROWS)  # it cannot know R, and `experts` will ask
    return arrivals


def collect(link: Link, results: Tensor, inverse: Tensor, sent: Tensor, received: Tensor, divisor: int = 1) -> Tensor:
    """[R,H] -> [T,H]: each token's sum over the ranks that it visited."""
    return _collect(results, inverse, sent, received, link.name, divisor)[0]


@Step
def _depart(
    run: Backend, x: Batch, ids: Batch, weights: Batch, held: int, ranks: int, form: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The tokens and their routing by destination, each visit's row, and the rows for each rank.

    With a `form`, the slots for each rank and that number follow the last.
    """
    told = x.new_empty(ranks if form is None else 2 * ranks + 1, dtype=torch.int64)
    slots = None if form is None else told.fill_(form).narrow(0, ranks, ranks).zero_()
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
def _combine(run: Backend, rows: Batch, inverse: Batch, factor: int) -> Tensor:
    return run.combine(
        rows, inverse, None if factor == 1 else rows.new_empty(inverse.shape, dtype=torch.float32).fill_(factor)
    )


def _agree(link: Link, counts: Tensor) -> tuple[list[int], list[int], int]:
    """The rows to send and to receive, and the slots that those fill. This is the layer's one wait for the device."""
    table, n = link.transport.tell(counts), link.size
    for rank, told in enumerate(table):
        if told[-1] != table[0][-1]:
            raise ValueError(f"ranks 0 and {rank} give the experts different dtypes, widths or numbers of choices")
        if link.capacity is not None and (tokens := sum(row[rank] for row in table)) > link.capacity:
            raise link.overflow(rank, tokens)
    return table[link.rank][:n], [row[link.rank] for row in table], sum(row[n + link.rank] for row in table)


@collective_op("dispatch")
def _dispatch(
    x: Tensor, weights: Tensor, anchor: Tensor | None, ids: Tensor, experts: int, name: str, divisor: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The fields of `Arrivals`."""
    link, top_k = LINKS[name], ids.shape[1]
    form = None if link.peer else digest(x.dtype, x.shape[1], top_k)
    *outgoing, inverse, sent = _depart(x, ids, weights, experts, link.size, form)
    if link.peer:
        rows, routing, received = link.move(outgoing, sent, link.capacity, False)
        (ids, weights), slots = _arrive(routing, received, link.rank * experts), len(rows) * top_k
    else:
        leaving, coming, slots = _agree(link, sent)
        rows, routing = link.carry(outgoing, leaving, coming)
        ids, weights = _arrive(routing, None, link.rank * experts)
        sent, received = (torch.tensor(count, device="cpu") for count in (leaving, coming))
    return rows, weights, ids, x.new_empty(slots, 0), inverse, sent, received


@_dispatch.register_fake
def _(x: Tensor, weights: Tensor, anchor: Any, ids: Tensor, experts: int, name: str, _: int) -> tuple[Tensor, ...]:
    link, (tokens, top_k), unknown = LINKS[name], ids.shape, torch.library.get_ctx().new_dynamic_size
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
    tensors: list[Tensor], inverse: Tensor, sent: Tensor, received: Tensor, name: str, factor: int
) -> list[Tensor]:
    """[R,...] -> [T,...]: each token's sum over the ranks that it visited, times `factor`."""
    link = LINKS[name]
    if link.peer:
        *tensors, _ = link.move(tensors, received, inverse.numel(), True)
    else:
        tensors = link.carry(tensors, received.tolist(), sent.tolist(), least=1)  # a skipped visit indexes a row
    return [_combine(rows, inverse, factor) for rows in tensors]


@collective_op("dispatch_backward")
def _dispatch_backward(
    grad: Tensor, grad_weights: Tensor, inverse: Tensor, sent: Tensor, received: Tensor, name: str, divisor: int
) -> tuple[Tensor, Tensor]:
    grad, grad_weights = _bring_back([grad, grad_weights], inverse, sent, received, name, divisor)
    return grad, grad_weights


@_dispatch_backward.register_fake
def _(grad: Tensor, grad_weights: Tensor, inverse: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(rows.new_empty(inverse.shape[0], rows.shape[1]) for rows in (grad, grad_weights))


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.link, ctx.divisor = LINKS[inputs[-2]], inputs[-1]
    ctx.save_for_backward(*output[-3:])
    ctx.mark_non_differentiable(output[3])
    ctx.set_materialize_grads(False)  # which would fill zeros for all the integers too
    ctx.forms = [(tensor.shape, tensor.dtype) for tensor in output[:2]]


def _differentiate_dispatch(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    route = ctx.saved_tensors
    pairs = zip(grads, ctx.forms, strict=False)
    given = [route[0].new_zeros(shape, dtype=dtype) if grad is None else grad for grad, (shape, dtype) in pairs]
    return *_dispatch_backward(*given, *route, ctx.link.name, ctx.divisor), *[None] * 5


_dispatch.register_autograd(_differentiate_dispatch, setup_context=_save_dispatch)


@collective_op("collect")
def _collect(
    rows: Tensor, inverse: Tensor, sent: Tensor, received: Tensor, name: str, divisor: int
) -> tuple[Tensor, Tensor]:
    """The sums, and an empty receipt that backward asks for.

    The receipt makes every rank repeat this exchange in a checkpoint. Otherwise a compiler decides for each rank, and
    one that has no tokens, or that has fallen back to running uncompiled, decides differently.
    """
    return _bring_back([rows], inverse, sent, received, name, 1)[0], inverse.new_empty(0)


@_collect.register_fake
def _(rows: Tensor, inverse: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return rows.new_empty(inverse.shape[0], rows.shape[1]), inverse.new_empty(0)


@collective_op("collect_backward")
def _collect_backward(
    grad: Tensor, receipt: Tensor, inverse: Tensor, sent: Tensor, received: Tensor, name: str, divisor: int, rows: int
) -> Tensor:
    link = LINKS[name]
    outgoing = [_spread(grad, inverse, divisor)]
    if link.peer:
        return link.move(outgoing, sent, rows, False)[0]
    return link.carry(outgoing, sent.tolist(), received.tolist())[0]


@_collect_backward.register_fake
def _(grad: Tensor, *rest: Any) -> Tensor:
    return grad.new_empty(rest[-1], grad.shape[1])


def _save_collect(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    rows, *route, name, ctx.divisor = inputs
    ctx.link, ctx.rows = LINKS[name], rows.shape[0]
    ctx.save_for_backward(output[1], *route)


def _differentiate_collect(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    return _collect_backward(grad, *ctx.saved_tensors, ctx.link.name, ctx.divisor, ctx.rows), *[None] * 5


_collect.register_autograd(_differentiate_collect, setup_context=_save_collect)
