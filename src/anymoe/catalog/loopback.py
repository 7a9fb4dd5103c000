"""The peer transport's kernels on one rank, over a local buffer: the form in which the operator table can run them."""

from typing import Any

import torch
from torch import Tensor

from anymoe.ops import plain
from anymoe.ops.arguments import FLOATS, INTEGERS, check_tensor
from anymoe.ops.backend import backend
from anymoe.ops.custom import custom_op


def loopback(x: Tensor, splits: Tensor) -> Tensor:
    """x [M,N] with all but its first `splits[0]` rows zeroed. Those go into the buffer and out again."""
    check_tensor("x", x, ("M", "N"), FLOATS)
    check_tensor("splits", splits, (1,), INTEGERS, x)
    return _loopback(x, splits, False)


@custom_op("loopback")
def _loopback(x: Tensor, splits: Tensor, reverse: bool) -> Tensor:
    rows = len(x)
    with backend(x) as run:
        if run is plain:
            return x.where(torch.arange(rows, device=x.device)[:, None] < splits, 0).contiguous()
        from anymoe.kernels.exchange.all_to_all import exchange
        from anymoe.kernels.exchange.buffers import make_link, offset_of

        buffer = x.new_empty(offset_of(1, rows, x.shape[1] * x.itemsize), dtype=torch.uint8)
        head = buffer[: offset_of(1, 0, 0)].zero_()
        table = x.new_full((2,), buffer.data_ptr(), dtype=torch.int64)
        table[1:] += len(head) - 8  # nobody looks for a fault, so its word is a spare one
        link, header = make_link(table, 0, rows, timeout=1.0), (rows, rows, rows, 0, 0, 0)
        return exchange(link, [x], splits, header, rows, reverse=reverse, zero=True, direct=False)[0]


@_loopback.register_fake
def _(x: Tensor, splits: Tensor, reverse: bool) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, splits, ctx.reverse = inputs
    ctx.save_for_backward(splits)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _loopback(grad, ctx.saved_tensors[0], not ctx.reverse), None, None


_loopback.register_autograd(_backward, setup_context=_save)
