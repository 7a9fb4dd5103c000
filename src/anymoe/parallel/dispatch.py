"""Dispatch and combine as two operators that wait, for experts that run as ordinary autograd between them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anymoe.ops.arguments import MOST_ROWS
from anymoe.ops.custom import trains
from anymoe.parallel.link import LINKS, Layer, Link
from anymoe.parallel.ordering import collective_op, keep_order
from anymoe.parallel.route import Combine, Dispatch, Gradients, Route
from anymoe.parallel.transport.places import Stage
from anymoe.private.torch import assume


class Dispatched(NamedTuple):
    """`Arrivals` as tensors, its route spread out."""

    rows: Tensor
    weights: Tensor
    ids: Tensor
    slots: Tensor  # [S,0]: a size that a compiler can follow
    inverse: Tensor
    sent: Tensor
    received: Tensor
    relayed: Tensor


def dispatch(
    layer: Layer,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: int,
    learns: bool = False,
    divisor: int = 1,
    fp8: bool = False,
) -> Dispatched:
    """Sends x [T,H] to the ranks that ids [T,k] names. If one rank wants gradients, the frozen ones join its backward.

    Args:
        experts: how many each rank holds.
        learns: whether this rank's experts need gradients.
        divisor: of the gradients between here and `combine`, which takes it too. Those of x and `weights` are
            multiplied back, which is cheaper than a pass over the experts' gradients.
        fp8: the tokens travel in FP8.
    """
    link, wants = layer.link, learns or trains((x, weights))
    anchor = link.anchor if may_train(layer, wants) else None
    came = Dispatched(*_dispatch(x, weights, anchor, ids, layer.tag, experts, wants, fp8, link.name, divisor))
    if not (wants or layer.trains):
        came = came._replace(rows=came.rows.detach(), weights=came.weights.detach())
    if torch.compiler.is_compiling():
        keep_order()
        assume(came.ids.numel() <= MOST_ROWS)  # it cannot know R, and `experts` will ask
    return came


def may_train(layer: Layer, wants: bool) -> bool:
    """Before the call. Uncompiled, a rank that wants no gradients may hear in this very one whether others do."""
    return wants or bool(layer.trains) or not torch.compiler.is_compiling()


def combine(
    layer: Layer,
    results: Tensor,
    inverse: Tensor,
    sent: Tensor,
    received: Tensor,
    relayed: Tensor | None = None,
    divisor: int = 1,
) -> Tensor:
    """[R,H] -> [T,H]: each token's sum over the ranks that it visited."""
    return _combine(results, inverse, sent, received, relayed, layer.tag, layer.link.name, divisor)[0]


def tensors_of(route: Route) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For an operator's results, which cannot be None."""
    return *route[:3], route.inverse.new_empty(0, 0) if route.relayed is None else route.relayed


def fake_sizes(link: Link, top_k: int) -> tuple[Any, Any]:
    """The rows that arrive, and their slots."""
    unknown = torch.library.get_ctx().new_dynamic_size
    return (link.capacity, link.capacity * top_k) if link.peer and link.capacity else (unknown(), unknown())


def fake_route(link: Link, ids: Tensor) -> tuple[Tensor, ...]:
    """The fake form of `tensors_of`."""
    (tokens, top_k), hops = ids.shape, 2 if link.relays else 1
    relayed: tuple[Any, Any] = (0, 0)
    if link.relays:
        relayed = torch.library.get_ctx().new_dynamic_size(), min(top_k, link.size // link.relays)
    shape, device = ((link.size,), ids.device) if link.peer else ((hops, link.size), "cpu")
    return (
        ids.new_empty(tokens, min(top_k, link.relays or link.size), dtype=torch.int32),
        *(ids.new_empty(shape, dtype=torch.int64, device=device) for _ in range(2)),
        ids.new_empty(relayed, dtype=torch.int32),
    )


@collective_op("dispatch")
def _dispatch(
    x: Tensor,
    weights: Tensor,
    anchor: Tensor | None,
    ids: Tensor,
    tag: Tensor,
    experts: int,
    wants: bool,
    fp8: bool,
    name: str,
    divisor: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The fields of `Dispatched`."""
    came = Dispatch(LINKS[name], tag, (x, ids, weights), experts, wants, fp8).wait()
    return *came[:3], x.new_empty(came.slots, 0), *tensors_of(came.route)


@_dispatch.register_fake
def _(x: Tensor, weights: Tensor, anchor: Any, ids: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    link, top_k = LINKS[rest[-2]], ids.shape[1]
    rows, slots = fake_sizes(link, top_k)
    routing = (x.new_empty(rows, top_k, dtype=dtype) for dtype in (torch.float32, torch.int32))
    return x.new_empty(rows, x.shape[1]), *routing, x.new_empty(slots, 0), *fake_route(link, ids)


@collective_op("dispatch_backward")
def _dispatch_backward(
    grad: Tensor,
    grad_weights: Tensor,
    inverse: Tensor,
    sent: Tensor,
    received: Tensor,
    relayed: Tensor,
    tag: Tensor,
    name: str,
    divisor: int,
) -> tuple[Tensor, Tensor]:
    returning = Combine(LINKS[name], tag, Stage.DISPATCH_BACKWARD, divisor)
    returning.start([grad, grad_weights], Route(inverse, sent, received, relayed))
    grad, grad_weights = returning.wait()
    return grad, grad_weights


@_dispatch_backward.register_fake
def _(grad: Tensor, grad_weights: Tensor, inverse: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(rows.new_empty(inverse.shape[0], rows.shape[1]) for rows in (grad, grad_weights))


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.link, ctx.tag, ctx.divisor = LINKS[inputs[-2]], inputs[4], inputs[-1]
    ctx.save_for_backward(*output[4:])
    ctx.mark_non_differentiable(output[3])
    ctx.set_materialize_grads(False)  # which would fill zeros for all the integers too
    ctx.forms = [(tensor.shape, tensor.dtype) for tensor in output[:2]]


def _differentiate_dispatch(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    route = ctx.saved_tensors
    pairs = zip(grads, ctx.forms, strict=False)
    given = [route[0].new_zeros(shape, dtype=dtype) if grad is None else grad for grad, (shape, dtype) in pairs]
    return *_dispatch_backward(*given, *route, ctx.tag, ctx.link.name, ctx.divisor), *[None] * 8


_dispatch.register_autograd(_differentiate_dispatch, setup_context=_save_dispatch)


@collective_op("combine")
def _combine(
    rows: Tensor,
    inverse: Tensor,
    sent: Tensor,
    received: Tensor,
    relayed: Tensor | None,
    tag: Tensor,
    name: str,
    divisor: int,
) -> tuple[Tensor, Tensor]:
    """The sums, and an empty receipt that backward asks for.

    The receipt makes every rank repeat this exchange in a checkpoint. Otherwise a compiler decides for each rank, and
    one that has no tokens, or that has fallen back to running uncompiled, decides differently.
    """
    returning = Combine(LINKS[name], tag, Stage.COMBINE)
    returning.start([rows], Route(inverse, sent, received, relayed))
    return returning.wait()[0], inverse.new_empty(0)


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
    relayed: Tensor | None,
    tag: Tensor,
    name: str,
    divisor: int,
    rows: int,
) -> Tensor:
    return Gradients(LINKS[name], tag, grad, [Route(inverse, sent, received, relayed)], [rows], divisor, False).wait()


@_combine_backward.register_fake
def _(grad: Tensor, *rest: Any) -> Tensor:
    return grad.new_empty(rest[-1], grad.shape[1])


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    rows, *route, ctx.tag, name, ctx.divisor = inputs
    ctx.link, ctx.rows = LINKS[name], rows.shape[0]
    ctx.save_for_backward(output[1], *route)


def _differentiate_combine(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    return _combine_backward(grad, *ctx.saved_tensors, ctx.tag, ctx.link.name, ctx.divisor, ctx.rows), *[None] * 7


_combine.register_autograd(_differentiate_combine, setup_context=_save_combine)
