"""For ranks that all hold the same tokens: each computes a part of the result, and the parts are summed."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anymoe.parallel.agreement import gather
from anymoe.parallel.link import LINKS, Link
from anymoe.parallel.ordering import collective_op


@collective_op("sum_over_ranks")
def sum_over_ranks(part: Tensor, name: str) -> Tensor:
    """The sum of every rank's [rows, width], in fp32 and with the same bits on all. Its gradient passes as it is."""
    link, rows = LINKS[name], len(part)
    if link.peer and rows * link.size <= (link.capacity or 0):  # few rows: every rank sends all of them to every rank
        splits = part.new_full((link.size,), rows, dtype=torch.int64)
        parts, _ = link.move([part.repeat(link.size, 1)], splits, rows * link.size, False)
        return parts.view(link.size, *part.shape).sum(0, dtype=torch.float32).to(part.dtype)
    total = part.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total, group=link.group)
    return total.to(part.dtype)


@sum_over_ranks.register_fake
def _(part: Tensor, name: str) -> Tensor:
    return part.new_empty(part.shape)


sum_over_ranks.register_autograd(lambda ctx, grad: (grad, None), setup_context=lambda ctx, inputs, output: None)


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, name: str) -> Tensor:
        ctx.link_name = name
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return sum_over_ranks(grad, ctx.link_name), None


def sum_gradient(tensor: Tensor, link: Link) -> Tensor:
    """The tensor, which all ranks hold and of whose gradient each finds only a part."""
    return _SumGradient.apply(tensor, link.name) if torch.is_grad_enabled() and tensor.requires_grad else tensor


def check_same_tokens(x: Tensor, link: Link) -> None:
    """Ranks with a batch each would get the sum of unrelated tokens' results, and nothing else would show it."""
    first, *others = gather(link.group, x.device, x.detach()[:, 0].float().cpu())
    for rank, other in enumerate(others, 1):
        if other.shape != first.shape or (other - first).norm() > 0.1 * first.norm():
            raise ValueError(
                f"ranks 0 and {rank} hold different tokens, but with replicated=True or split='intermediate' all "
                "ranks of the mesh must hold the same: give them one batch and one seed"
            )
