"""The balance loss of the global batch: the choices of all ranks, in all calls since the last optimizer step.

Backward takes the counts as they are when it runs. So a checkpoint has nothing to repeat, and the gradient is the same
with and without one in whatever order the passes come. Compiled code would keep the counts of the forward pass, so they
stay outside its graph, and two operators find them by the router's ticket.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from anymoe.nn.balance import shares
from anymoe.nn.replicas import KNOWN, Known, groups_holding
from anymoe.private.torch import in_backward


def _start_again(*_: Any) -> None:
    """On the device, so that a CUDA graph follows. The slopes stay: some optimizers step in the middle of backward."""
    for step in list(KNOWN.values()):
        if step.totals is not None:
            step.totals.zero_()


@functools.cache
def _follow_optimizers() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_start_again))


def _add(step: Known, counts: Tensor, tokens: Tensor) -> None:
    _follow_optimizers()
    news = torch.cat([counts, tokens[None], counts.new_ones(1)])
    for group in groups_holding(step.router()):  # groups may overlap: only ratios are used
        dist.all_reduce(news, group=group)
    if step.totals is None or step.totals.device != news.device:
        with torch.inference_mode(False):
            step.totals, step.slopes = torch.zeros_like(news), torch.zeros_like(counts, dtype=torch.float32)
    choices, (all_tokens, calls) = step.totals.add_(news)[:-2], step.totals[-2:]
    # Over the mean call's tokens, so that the mean of the calls' losses weighs every token alike.
    step.slopes.copy_(len(counts) * shares(choices) * (calls.float() / all_tokens.clamp(min=1)))


@torch.library.custom_op("anymoe::global_balance", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def global_balance(
    scores: Tensor, counts: Tensor, tokens: Tensor, ids: Tensor, ticket: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss for a call's summed scores [E], and a copy of its ids.

    The experts take that copy, so a compiler can neither drop the all-reduce nor move it past their exchange.
    """
    step = KNOWN[int(ticket)]
    if not in_backward():
        _add(step, counts, tokens)
    return (scores * step.slopes).sum(), ids.clone()


@torch.library.custom_op("anymoe::global_balance_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _gradient(grad: Tensor, ticket: Tensor, num_experts: int) -> Tensor:
    return grad * KNOWN[int(ticket)].slopes


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
    ctx.num_experts = len(inputs[0])
    ctx.save_for_backward(inputs[-1])


global_balance.register_fake(lambda scores, counts, tokens, ids, ticket: (scores.new_empty(()), torch.empty_like(ids)))
_gradient.register_fake(lambda grad, ticket, num_experts: grad.new_empty(num_experts))
global_balance.register_autograd(
    lambda ctx, grad, _: (_gradient(grad, *ctx.saved_tensors, ctx.num_experts), *[None] * 4), setup_context=_save
)
