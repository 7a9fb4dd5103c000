"""The pipeline under autograd. To a compiler it is one operator each way, so that no transfer outlives an operator."""

import functools
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anymoe.activation import Epilogue, find_activation
from anymoe.formats.projection import Projection
from anymoe.nn.beside import take_beside
from anymoe.nn.stacks import Layout, Stacks
from anymoe.operands import Sorted
from anymoe.ops.arguments import as_epilogue, autocasts, check_precision
from anymoe.ops.custom import trains
from anymoe.ops.experts.api import Adapter, as_projection, autocast_projection, known_epilogue
from anymoe.ops.experts.autograd import empty_gradients, empty_low, empty_up
from anymoe.ops.experts.steps import Maybe, Wanted
from anymoe.parallel import pipeline
from anymoe.parallel.dispatch import fake_route, fake_sizes, may_train, tensors_of
from anymoe.parallel.link import LINKS, Layer
from anymoe.parallel.ordering import in_order, keep_order
from anymoe.parallel.pipeline import Chunk, Weights
from anymoe.parallel.route import Dispatch, Gradients, Route
from anymoe.private.torch import free_saved_tensors, ordinary, watched


class _Call(NamedTuple):
    """Both operators' arguments end with these, both projections and the epilogue."""

    tag: Tensor
    name: str
    held: int
    divisor: int
    precision: str | None


_CALL, _PROJECTION, _CHUNK = len(_Call._fields), len(Projection._fields), 13  # the last counts a chunk's tensors
_OWN = 6  # the forward operator's arguments before those
_ARGUMENTS = _OWN + _CALL + 2 * _PROJECTION + len(Epilogue._fields)
_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", str: "str", str | None: "str?"}
_SHARED = ", ".join(
    f"{_TYPES.get(kind) or kind.__name__} {prefix}{name}"
    for prefix, group in (("", _Call), ("gate_up_", Projection), ("down_", Projection), ("", Epilogue))
    for name, kind in typing.get_type_hints(group).items()
)


def can_overlap(layout: Layout) -> bool:
    """Whether the experts are one fused step."""
    return not (callable(layout.activation) or layout.weight_input or layout.adapter_dropout)


def travels_in_fp8(precision: str | None) -> bool:
    return precision == "fp8_rowwise"


def run_overlapped(
    layer: Layer,
    stacks: Stacks,
    layout: Layout,
    tokens: tuple[Tensor, Tensor, Tensor],
    pairs: dict[str, Adapter],
    held: int,
    divisor: int,
) -> Tensor:
    """`run_stacks` between a dispatch and a combine, for `tokens`: x, ids and weights."""
    (x, ids, weights), link, compiling = tokens, layer.link, torch.compiler.is_compiling()
    gate_up = as_projection("gate_up", stacks.gate_up, stacks.gate_up_bias, pairs.get("gate_up_adapter"))
    down = as_projection("down", stacks.down, stacks.down_bias, pairs.get("down_adapter"))
    if autocasts(x):
        gate_up, down = autocast_projection(gate_up), autocast_projection(down)
    activation: Any = layout.activation
    epilogue = (as_epilogue if compiling else known_epilogue)(find_activation(activation), layout.interleaved)
    shared = (layer.tag, link.name, held, divisor, layout.precision, *gate_up, *down, *epilogue)
    wants = trains((x, weights, *gate_up, *down))
    if watched() or not all(ordinary(t) for t in (*tokens, *gate_up, *down) if isinstance(t, Tensor)):
        if compiling:
            keep_order()
        keeps = torch.is_grad_enabled() and may_train(layer, wants)
        y = _forward(x, weights, link.anchor if keeps else None, ids, wants, keeps, *shared)[0]
        return y if wants or layer.trains else y.detach()

    beside, (call, experts) = take_beside(), _grouped(shared)
    with torch.no_grad():
        dispatch = _dispatch(call, experts, tokens, wants, beside is not None)
    keeps = torch.is_grad_enabled() and (wants or bool(layer.trains))
    ticket = _Start.apply(x, weights, link.anchor, ids, wants, keeps, *shared) if keeps else None
    if beside is not None:
        beside()
    if keeps:
        return _End.apply(ticket, dispatch, shared, beside is not None)
    with torch.no_grad():
        return pipeline.forward(dispatch, experts, False)[0]


def _grouped(shared: Sequence[Any]) -> tuple[_Call, Weights]:
    call, middle, end = _Call(*shared[:_CALL]), _CALL + _PROJECTION, _CALL + 2 * _PROJECTION
    projections = Projection(*shared[_CALL:middle]), Projection(*shared[middle:end])
    precision = check_precision(call.precision), travels_in_fp8(call.precision)
    return call, Weights(*projections, Epilogue(*shared[end:]), *precision)


def _dispatch(
    call: _Call, experts: Weights, tokens: tuple[Tensor, Tensor, Tensor], wants: bool, beside: bool
) -> Dispatch:
    link, fp8 = LINKS[call.name], travels_in_fp8(call.precision)
    return Dispatch(link, call.tag, tokens, call.held, wants, fp8, link.chunks, beside, experts.slot_work)


def _finished(dispatch: Dispatch, experts: Weights, keeps: bool) -> list[Tensor]:
    """The result and, if it `keeps` them, the rows and each chunk's tensors."""
    y, chunks = pipeline.forward(dispatch, experts, keeps)
    results = [y, dispatch.rows] if keeps else [y]
    for chunk in chunks:
        lows = [y.new_empty(0) if low is None else low for low in (chunk.first_low, chunk.low)]
        results += [chunk.pre, *lows, chunk.ids, chunk.weights, *chunk.slots, *tensors_of(chunk.route)]
    return results


def _chunks(saved: list[Any], experts: Weights) -> list[Chunk]:
    """It empties `saved`."""
    chunks = []
    while saved:
        (pre, *lows, ids, weights), slots, route = saved[:5], saved[5:9], saved[9:_CHUNK]
        lows = [None if projection.a is None else low for low, projection in zip(lows, experts[:2], strict=True)]
        chunks.append(Chunk(pre, lows[0], lows[1], ids, weights, Sorted(*slots), Route(*route)))
        del saved[:_CHUNK]
    return chunks


def _define(name: str, own: str, function: Any) -> Any:
    schema = f"({own}, {_SHARED}) -> Tensor[]"
    operator = torch.library.custom_op(f"anymoe::{name}", function, mutates_args=(), schema=schema)
    in_order(name)
    return operator


def _run_forward(x: Tensor, weights: Tensor, _: Maybe, ids: Tensor, wants: bool, keeps: bool, *shared: Any) -> Any:
    call, experts = _grouped(shared)
    return _finished(_dispatch(call, experts, (x, ids, weights), wants, False), experts, keeps)


def _fake_forward(x: Tensor, weights: Tensor, _: Maybe, ids: Tensor, wants: bool, keeps: bool, *shared: Any) -> Any:
    (call, experts), top_k = _grouped(shared), ids.shape[1]
    if not keeps:
        return [x.new_empty(x.shape)]
    link = LINKS[call.name]
    results = [x.new_empty(x.shape), x.new_empty(_fake_rows(link), x.shape[1])]
    for part in ids.tensor_split(link.chunks):
        rows, slots = fake_sizes(link, top_k)
        routing = [x.new_empty(rows, top_k, dtype=dtype) for dtype in (torch.int32, torch.float32)]
        pre, first_low, *sort = empty_up(x, routing[0], experts.gate_up, slots)
        lows = [x.new_empty(0) if low is None else low for low in (first_low, empty_low(pre, experts.down))]
        results += [pre, *lows, *routing, *sort, *fake_route(link, part)]
    return results


def _fake_rows(link: Any) -> Any:
    return link.capacity if link.peer else torch.library.get_ctx().new_dynamic_size()


def _wanted(needs: Sequence[bool]) -> tuple[Wanted, Wanted]:
    """The input's gradient always returns, since other ranks' tokens may need it."""
    return Wanted(True, *needs[:4]), Wanted(True, *needs[4:])


def _begin_backward(
    grad: Tensor, rows: Maybe, saved: list[Any], needs: list[bool], shared: Sequence[Any], beside: bool
) -> Callable[[], list[Tensor]]:
    """The rest, which gives the gradients of x and the routing's weights, and those that the projections need."""
    call, experts = _grouped(shared)
    link, chunks = LINKS[call.name], _chunks(saved, experts)
    routes, sizes = [chunk.route for chunk in chunks], [len(chunk.weights) for chunk in chunks]
    coming = Gradients(link, call.tag, grad, routes, sizes, call.divisor, beside)
    return lambda: [g for g in pipeline.backward(coming, rows, chunks, experts, _wanted(needs)) if g is not None]


def _run_backward(grad: Tensor, _: Maybe, rows: Maybe, saved: list[Any], needs: list[bool], *shared: Any) -> Any:
    return _begin_backward(grad, rows, list(saved), needs, shared, False)()


def _fake_backward(grad: Tensor, _: Maybe, rows: Maybe, saved: list[Any], needs: list[bool], *shared: Any) -> Any:
    experts = _grouped(shared)[1]
    grads = [grad.new_empty(grad.shape), grad.new_empty(grad.shape[0], saved[3].shape[1], dtype=torch.float32)]
    for projection, wanted in zip(experts[:2], _wanted(needs), strict=True):
        grads += [found for found in empty_gradients(grad, projection, wanted) if found is not None]
    return grads


# The places of weight, bias, a and b among the shared arguments, for both projections.
_TRAINABLE = [_CALL + first + field for first in (0, _PROJECTION) for field in range(4)]


def _save(ctx: Any, shared: Sequence[Any], output: list[Tensor]) -> None:
    call, experts = _grouped(shared)
    ctx.link, ctx.form = LINKS[call.name], (output[0].shape, output[0].dtype)
    ctx.others = [None if isinstance(value, Tensor) else value for value in shared]
    needs_rows = any(
        tensor is not None and tensor.requires_grad for tensor in (experts.gate_up.weight, experts.gate_up.a)
    )
    tensors = [value if isinstance(value, Tensor) else None for value in shared]
    ctx.save_for_backward(*tensors, output[1] if needs_rows else None, *output[2:])


def _save_results(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    if len(output) > 1:
        _save(ctx, inputs[_OWN:], output)


def _unpack(ctx: Any) -> tuple[Maybe, list[Any], list[Any]]:
    """The rows, the chunks' tensors and the shared arguments."""
    saved, count = list(ctx.saved_tensors), len(ctx.others)
    free_saved_tensors(ctx)
    shared = [other if tensor is None else tensor for tensor, other in zip(saved, ctx.others, strict=False)]
    return saved[count], saved[count + 1 :], shared


def _needs(ctx: Any) -> list[bool]:
    return [ctx.needs_input_grad[_OWN + place] for place in _TRAINABLE]


def _placed(found: list[Tensor], needs: list[bool]) -> tuple[Maybe, ...]:
    """A gradient or None for each of the forward operator's arguments."""
    places = [0, 1, *(_OWN + place for place, needed in zip(_TRAINABLE, needs, strict=True) if needed)]
    return tuple(map(dict(zip(places, found, strict=True)).get, range(_ARGUMENTS)))


def _anchor(ctx: Any) -> Maybe:
    """With it, a gradient of the gradients is an error, and not a silent zero."""
    return ctx.link.anchor if torch.is_grad_enabled() else None


def _differentiate(ctx: Any, grads: list[Maybe]) -> tuple[Maybe, ...]:
    (rows, saved, shared), needs = _unpack(ctx), _needs(ctx)
    grad = saved[0].new_zeros(ctx.form[0], dtype=ctx.form[1]) if grads[0] is None else grads[0]
    return _placed(_backward(grad, _anchor(ctx), rows, saved, needs, *shared), needs)


class _Start(torch.autograd.Function):
    """Takes the forward operator's arguments. Its result is an empty ticket, and its backward ends what `_End`'s began.

    Autograd takes later nodes first. So what ran between these two has its backward beside a transfer, too.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, *_: Any) -> Tensor:
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Maybe, ...]:
        rest, ctx.rest = ctx.rest, None
        return _placed(rest(), _needs(ctx))


class _End(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, dispatch: Dispatch, shared: tuple[Any, ...], beside: bool) -> Tensor:
        output = _finished(dispatch, _grouped(shared)[1], True)
        _save(ctx, shared, output)
        ctx.start, ctx.beside = ticket.grad_fn, beside
        return output[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        (rows, saved, shared), needs = _unpack(ctx), _needs(ctx.start)
        if torch.is_grad_enabled() or watched() or not ordinary(grad):
            ctx.start.rest = functools.partial(_backward, grad, _anchor(ctx), rows, saved, needs, *shared)
        else:
            ctx.start.rest = _begin_backward(grad, rows, saved, needs, shared, ctx.beside)
        return grad.new_empty(0), None, None, None


_forward = _define(
    "sharded_experts", "Tensor x, Tensor weights, Tensor? anchor, Tensor ids, bool wants, bool keeps", _run_forward
)
_backward = _define(
    "sharded_experts_backward", "Tensor grad, Tensor? anchor, Tensor? rows, Tensor[] saved, bool[] needs", _run_backward
)
_forward.register_fake(_fake_forward)
_backward.register_fake(_fake_backward)
_forward.register_autograd(_differentiate, setup_context=_save_results)
