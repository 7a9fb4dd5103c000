"""An exchange as a custom operator, with its gradient: the same exchange the other way."""

from typing import Any

import torch
from torch import Tensor

from anymoe.parallel.link import LINKS
from anymoe.parallel.ordering import in_order, keep_order
from anymoe.private.torch import order_as_effect, tracing_a_region


def _move(
    tensors: list[Tensor],
    splits: Tensor,
    anchor: Tensor | None,
    name: str,
    rows: int | None,
    reverse: bool,
    raw: bool,
) -> list[Tensor]:
    """`anchor` requires a gradient, so that backward comes here even on a rank whose tensors need none."""
    (layer,) = LINKS[name].layers.values()
    return layer.link.transport.move(tensors, splits, rows, reverse, raw, layer.number)


def _fake(tensors: list[Tensor], splits: Tensor, anchor: Tensor | None, name: str, rows: Any, *_: bool) -> list[Tensor]:
    rows = torch.library.get_ctx().new_dynamic_size() if rows is None else rows
    return [*(t.new_empty(rows, *t.shape[1:]) for t in tensors), splits.new_empty(splits.shape, dtype=torch.int64)]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, _, _, ctx.name, _, ctx.reverse, _ = inputs
    ctx.layers = [*LINKS[ctx.name].layers.values()]  # which must outlive the results, even if their AllToAllV does not
    ctx.rows, ctx.floats = tensors[0].shape[0], [t.is_floating_point() or t.is_complex() for t in tensors]
    ctx.save_for_backward(output[-1])


def _define(name: str, ordered: bool, *tags: torch.Tag) -> Any:
    def gradient(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
        sent = [gradient for gradient, floats in zip(gradients[:-1], ctx.floats, strict=True) if floats]
        returned = iter(operator(sent, *ctx.saved_tensors, None, ctx.name, ctx.rows, not ctx.reverse, True))
        return [next(returned) if floats else None for floats in ctx.floats], *[None] * 6

    operator = torch.library.custom_op(f"anymoe::{name}", _move, mutates_args=(), tags=tags)
    operator.register_fake(_fake)
    operator.register_autograd(gradient, setup_context=_keep)
    if ordered:
        order_as_effect(operator)
    else:
        torch.fx.node.has_side_effect(in_order(name))
    return operator


# Other ranks wait for an exchange, so the compiler must neither drop nor reorder one. But it cannot recompute an
# ordered operator: inside a checkpoint, the order is given to Inductor directly.
_OPERATORS = {
    (transport, ordered): _define(f"{transport}_exchange{'_ordered' * ordered}", ordered, *tags)
    for transport, tags in (("peer", ()), ("collective", (torch.Tag.cudagraph_unsafe,)))
    for ordered in (False, True)
}


def operator_for(transport: str) -> Any:
    if in_a_region := torch.compiler.is_dynamo_compiling() and tracing_a_region():
        keep_order()
    return _OPERATORS[transport, not in_a_region]
