"""A sharded layer's experts between its exchanges, forward and backward, with the transfers beside the products.

    link     tokens 0 | tokens 1  | results 0 | results 1      dy 0 | dy 1   | dx 0   | dx 1
    experts           | experts 0 | experts 1 |                     | dx 0   | dx 1   | the weights' gradients

No later chunk hides the last one's results. If they take long, they are computed and sent a block of columns at a time,
which unlike a further chunk reads no weight twice.

Each chunk is sorted by expert on its own. The weights' gradients are one product over all chunks, for which those
rows are put into one order: a product for each chunk would write and add whole gradients.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from anymoe.activation import Epilogue
from anymoe.formats.projection import Projection
from anymoe.operands import Batch, Count, Sorted
from anymoe.ops.backend import Backend, Step
from anymoe.ops.experts import steps
from anymoe.ops.experts.checks import check_step
from anymoe.ops.experts.steps import Maybe, Wanted
from anymoe.parallel.route import Combine, Dispatch, Gradients, Route, cut
from anymoe.parallel.transport.places import Stage

_whole, _start = Step(steps.forward, check_step), Step(steps.start, check_step)
_finish, _down_backward, _up_backward = Step(steps.finish), Step(steps.down_backward), Step(steps.up_backward)
_WEIGHT_ONLY = Wanted(False, True, False, False, False)
BLOCK_WORK = 2 * 10**11  # multiply-adds: 0.6 ms on an H100, so that the host keeps ahead of the blocks
MOST_BLOCKS, COLUMNS = 4, 256  # a block is whole tiles of so many columns


class Weights(NamedTuple):
    """This rank's experts."""

    gate_up: Projection
    down: Projection
    epilogue: Epilogue
    fp8: Any  # as the steps take it
    by_rows: bool  # whether that has one scale for each row

    @property
    def slot_work(self) -> int:
        """As `Dispatch` takes it. Packed weights have scales for blocks of rows, and are not cut."""
        return self.down.weight.shape[1:].numel() if self.down.scales is None else 0


class Chunk(NamedTuple):
    """What backward needs of one."""

    pre: Any
    first_low: Maybe
    low: Maybe
    ids: Tensor
    weights: Tensor
    slots: Sorted
    route: Route


def forward(dispatch: Dispatch, experts: Weights, trains: bool) -> tuple[Tensor, list[Chunk]]:
    """The result [T,H] and, if it `trains`, the chunks."""
    (gate_up, down, epilogue, fp8, _), link, many = experts, dispatch.link, len(dispatch.pending) > 1
    returning, chunks = Combine(link, dispatch.tag, Stage.COMBINE), []
    while dispatch.pending:
        came = dispatch.wait()
        arguments = came.rows, came.ids, came.weights, *gate_up, *down, *epilogue, came.slots, fp8, trains
        blocks = 1 if dispatch.pending else min(max(dispatch.last_work // BLOCK_WORK, 1), MOST_BLOCKS)
        in_parts = many or blocks > 1
        with link.lane.leaving_room(many, first=True):
            y, pre, first_low, low, *rest = (_start if in_parts else _whole)(*arguments)
        for column, block, projection in _by_columns(y, down, blocks):
            if in_parts:
                with link.lane.leaving_room(many or column > 0, first=column > 0):
                    _finish(block, came.weights, *projection, low, *rest, fp8)
            returning.start([block], came.route, in_parts, column)
        if trains:
            chunks.append(Chunk(pre, first_low, low, came.ids, came.weights, Sorted(*rest[:4]), came.route))
        del y, block, rest
    return returning.wait()[0], chunks


def _by_columns(y: Tensor, down: Projection, blocks: int) -> Iterator[tuple[int, Tensor, Projection]]:
    """Each block's first column, room for it in the memory of the unwritten y, and the weights that make it."""
    if blocks == 1:
        yield 0, y, down
        return
    rows, hidden = y.shape
    most = math.ceil(hidden / blocks / COLUMNS) * COLUMNS
    for column in range(0, hidden, most):
        width = min(most, hidden - column)
        weight, bias, b = (t if t is None else t.narrow(1, column, width) for t in (down.weight, down.bias, down.b))
        block = y.view(-1).narrow(0, rows * column, rows * width).view(rows, width)
        yield column, block, Projection(cast(Tensor, weight), bias, down.a, b, scale=down.scale)


@Step
def _sort(run: Backend, ids: Batch, experts: int, rows: Count) -> tuple[Tensor, ...]:
    return tuple(run.sort(ids, experts, rows))


@Step
def _scatter(run: Backend, rows: Batch, places: Batch, out: Batch) -> Tensor:
    return run.scatter_rows(rows, places, out)


def backward(
    coming: Gradients, rows: Maybe, chunks: list[Chunk], experts: Weights, wanted: tuple[Wanted, Wanted]
) -> list[Maybe]:
    """The gradients of x and the routing's weights, and then four for each projection. It empties `chunks` as it goes.

    `rows` are `Dispatch`'s, which only the first projection's weight and its factor a need.
    """
    (gate_up, down, epilogue, fp8, by_rows), lane, many = experts, coming.link.lane, len(chunks) > 1
    sizes, ids, sorts = [len(c.weights) for c in chunks], [c.ids for c in chunks], [c.slots for c in chunks]
    returning = Combine(coming.link, coming.tag, Stage.DISPATCH_BACKWARD, coming.divisor)
    later = wanted[0].weight or wanted[1].weight
    grad_pres, activations, small = [], [], None
    for x in cut(rows, sizes):
        (pre, first_low, low, _, weights, slots, route), dy = chunks.pop(0), coming.wait()
        with lane.leaving_room(many, first=True):
            grad_pre, q, scales, grad_weights, weighted, *of_down = _down_backward(
                dy, pre, weights, low, *down, *slots, *epilogue, *wanted[1], fp8, by_rows, True
            )
        coming.rows = coming.rows if wanted[1].weight else None
        del pre, dy  # halfway through, which lowers the peak
        with lane.leaving_room(many, first=False):
            grad_x, _, *of_gate_up = _up_backward(
                grad_pre, q, scales, x, first_low, *gate_up, *slots, *wanted[0]._replace(weight=False), fp8
            )
        returning.start([grad_x, grad_weights], route, many or later)
        grad_pres.append(grad_pre if wanted[0].weight else None)
        activations.append(weighted)
        small = _added(small, [*of_gate_up, *of_down])
        del grad_pre, q, scales, weighted, grad_x, grad_weights, weights, slots

    grad_gate_up = grad_down = None
    slots, places = _one_order(ids, sorts, len(down.weight)) if many and later else (sorts[0], [])
    del ids, sorts
    if wanted[1].weight:  # as the gradient of a first projection, which is the same product
        with lane.leaving_room(True, first=True):
            grad_down = _weight_gradient(_joined(activations, places), coming.rows, down.weight.mT, slots, fp8).mT
    coming.rows = None
    if wanted[0].weight:
        grad_pre = _joined(grad_pres, places)
        del places
        with lane.leaving_room(True, first=grad_down is None):
            grad_gate_up = _weight_gradient(grad_pre, rows, gate_up.weight, slots, fp8)
        del grad_pre
    assert small is not None
    return [*returning.wait(), grad_gate_up, *small[:3], grad_down, *small[3:]]


def _added(sums: list[Maybe] | None, terms: list[Maybe]) -> list[Maybe]:
    """The gradients of biases and factors, which are small enough to be found for each chunk."""
    return (
        terms
        if sums is None
        else [a if a is None or b is None else a.add_(b) for a, b in zip(sums, terms, strict=True)]
    )


def _one_order(ids: list[Tensor], sorts: list[Sorted], experts: int) -> tuple[Sorted, list[Tensor]]:
    """The sort of all chunks together, and the row in it of each chunk's rows. None of those is a skipped slot's."""
    slots = Sorted(*_sort(torch.cat(ids), experts, sum(len(part.order) for part in sorts)))
    inverses = slots.inverse.split([len(part) for part in ids])
    return slots, [inverse.flatten().index_select(0, part.order) for inverse, part in zip(inverses, sorts, strict=True)]


def _joined(parts: list[Any], places: list[Tensor]) -> Tensor:
    """It empties `parts`, to free each as early as it can."""
    if not places:
        return parts.pop()
    joined = parts[0].new_empty(sum(map(len, places)), parts[0].shape[1])
    for part in places:
        _scatter(parts.pop(0), part, joined)
    return joined


def _weight_gradient(grad: Tensor, tokens: Maybe, weight: Tensor, slots: Sorted, fp8: Any) -> Tensor:
    return _up_backward(grad, None, None, tokens, None, *Projection(weight), *slots, *_WEIGHT_ONLY, fp8)[1]
