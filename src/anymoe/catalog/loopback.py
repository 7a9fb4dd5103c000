"""The exchange's kernels on one rank, over a local buffer: the form in which the table of operators can run them."""

from typing import Any

import torch
from torch import Tensor

from anymoe.operands import Batch
from anymoe.ops import plain
from anymoe.ops.arguments import FLOATS, INTEGERS, check_tensor
from anymoe.ops.backend import Backend, backend_for
from anymoe.ops.custom import CustomOp, custom_op


def loopback(x: Tensor, splits: Tensor) -> Tensor:
    """x [M,N] with all but its first `splits[0]` rows zeroed. Those go into the buffer and out again."""
    check_tensor("x", x, ("M", "N"), FLOATS)
    check_tensor("splits", splits, (1,), INTEGERS, x)
    return _loopback(x, splits, False)


def _through_a_buffer(x: Tensor, splits: Tensor, reverse: bool) -> Tensor:
    rows = len(x)
    if backend_for(x.device) is plain:
        return x.where(torch.arange(rows, device=x.device)[:, None] < splits, 0).contiguous()
    from anymoe.kernels.exchange.barrier import notice
    from anymoe.kernels.exchange.buffers import RANK_BITS, make_buffers, offset_of
    from anymoe.parallel.transport.peer import exchange

    buffer = x.new_empty(offset_of(1, rows, x.shape[1] * x.itemsize), dtype=torch.uint8)
    head = buffer[: offset_of(1, 0, 0)].zero_()
    table = x.new_full((2,), buffer.data_ptr(), dtype=torch.int64)
    table[1:] += len(head) - 8  # nobody looks for a fault, so its word is a spare one
    header = rows, rows, rows, 0, 0, 0
    buffers, tag = make_buffers(table, 0, rows, timeout=1.0), table.new_zeros(1)
    board = table.new_zeros(2 + (1 << RANK_BITS))  # the marks that tell which transport each rank waits in
    notice(torch.arange(2, device=x.device) * 8 * (len(board) - 1) + board.data_ptr(), 0, -1)
    return exchange(*buffers, splits, tag, *header, rows, reverse, True, False, x)[0]


_loopback = CustomOp("loopback", _through_a_buffer)


@_loopback.register_fake
def _(x: Tensor, splits: Tensor, reverse: bool) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, splits, ctx.reverse = inputs
    ctx.save_for_backward(splits)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _loopback(grad, ctx.saved_tensors[0], not ctx.reverse), None, None


_loopback.register_autograd(_backward, setup_context=_save)


def routing_loopback(weights: Tensor, ids: Tensor, held: int, ranks: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The weights and ids as rank 1 would unpack them if they all came to it, and `pack_routing`'s visits and slots."""
    check_tensor("weights", weights, ("T", "k"), FLOATS)
    return _routing_loopback(weights, ids, held, ranks)


@custom_op("routing_loopback")
def _routing_loopback(
    run: Backend, weights: Batch, ids: Batch, held: int, ranks: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    slots = ids.new_zeros(ranks, dtype=torch.int64)
    visits, routing = run.pack_routing(ids, weights, held, ranks, slots)
    ids, weights = run.unpack_routing(routing, slots, held)
    return weights, ids, visits, slots


@_routing_loopback.register_fake
def _(weights: Tensor, ids: Tensor, held: int, ranks: int) -> tuple[Tensor, ...]:
    sizes = ids.shape, (ids.shape[0], torch.sym_min(ids.shape[1], ranks))
    integers = [ids.new_empty(size, dtype=torch.int32) for size in sizes]
    return weights.new_empty(ids.shape, dtype=torch.float32), *integers, ids.new_empty(ranks, dtype=torch.int64)
