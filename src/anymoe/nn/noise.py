"""Noise on a router's logits. It comes from PyTorch's generator, whose state a checkpoint restores."""

import torch
import torch.distributed as dist
from torch import Tensor

from anymoe.nn.replicas import KNOWN, among_others
from anymoe.nn.stacks import SHARDING


def with_noise(logits: Tensor, deviation: float, ticket: Tensor) -> Tensor:
    draws = torch.randn_like(logits)
    return logits + deviation * (_agree(draws, ticket) if among_others() else draws)


@torch.library.custom_op("anymoe::agree_on_noise", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _agree(draws: Tensor, ticket: Tensor) -> Tensor:
    """Ranks that hold the same tokens each compute a part of one result, so they all take the first one's draws."""
    draws, homes = draws.clone(), KNOWN[int(ticket)].homes.values()
    shardings = (getattr(module, SHARDING, None) for home in homes for module in home.modules())
    sharding = next(filter(None, shardings), None)
    if sharding and sharding.same_tokens:
        dist.broadcast(draws, group=sharding.mesh.get_group(), group_src=0)
    return draws


_agree.register_fake(lambda draws, ticket: torch.empty_like(draws))
