"""For ranks that all hold the same tokens: each computes a part of the result, and the parts are summed."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anymoe.parallel.link import LINKS, Layer
from anymoe.parallel.ordering import collective_op
from anymoe.parallel.transport.places import Stage


def sum_over_ranks(part: Tensor, layer: Layer) -> Tensor:
    """The sum of every rank's [rows, width], in fp32 and with the same bits on all. Its gradient passes as it is."""
    return _sum(part, layer.tag, layer.link.name, False)


@collective_op("sum_over_ranks")
def _sum(part: Tensor, tag: Tensor, name: str, backward: bool) -> Tensor:
    link, rows, stage = LINKS[name], len(part), Stage.SUM_BACKWARD if backward else Stage.SUM
    if link.peer and rows * link.size <= (link.capacity or 0):  # few rows: every rank sends all of them to every rank
        return link.gather(tag, stage, part).sum(0, dtype=torch.float32).to(part.dtype)
    table = link.meet(tag, stage, rows, part.shape[1])
    for rank in (rank for rank, theirs in enumerate(table) if theirs != table[0]):
        raise ValueError(
            f"ranks 0 and {rank} hold different tokens ({table[0][0]} and {table[rank][0]} of them), but with "
            "replicated=True or split='intermediate' all ranks of the mesh must hold the same"
        )
    total = part.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total, group=link.group)
    return link.spoil(total).to(part.dtype)


_sum.register_fake(lambda part, *_: part.new_empty(part.shape))
_sum.register_autograd(lambda ctx, grad: (grad, None, None, None), setup_context=lambda ctx, inputs, output: None)


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, tag: Tensor, name: str) -> Tensor:
        ctx.tag, ctx.link_name = tag, name
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _sum(grad, ctx.tag, ctx.link_name, True), None, None


def sum_gradient(tensor: Tensor, layer: Layer) -> Tensor:
    """The tensor, which all ranks hold and of whose gradient each finds only a part."""
    trains = torch.is_grad_enabled() and tensor.requires_grad
    return _SumGradient.apply(tensor, layer.tag, layer.link.name) if trains else tensor
