"""Which slots find their expert full. Nothing here waits for the device."""

import torch
from torch import Tensor

PRIORITIES = ("position", "score", "weight")


def capacity_for(ids: Tensor, num_experts: int, factor: float, mask: Tensor | None) -> Tensor | int:
    """Tutel's formula, for the real tokens. With a mask the device works it out, in Python's precision."""
    tokens, top_k = ids.shape
    if mask is None:
        return top_k * max(int(factor * ((tokens + num_experts - 1) // num_experts)), 1)
    return top_k * (factor * ((mask.sum() + num_experts - 1) // num_experts).double()).long().clamp(min=1)


def over_capacity(ids: Tensor, capacity: Tensor | int, merit: Tensor | None) -> Tensor:
    """For ids [T,k]. All first choices queue before any second, in the order of the tokens.

    A merit of shape [T] puts the tokens in falling order of it first. One of shape [T,k] so orders the slots.
    """
    tokens, top_k = ids.shape
    places = torch.arange(tokens * top_k, device=ids.device)
    if merit is None:
        queue, slots = ids.T.flatten().sort(stable=True)
    else:
        if merit.ndim == 1:
            arrivals = places.view(top_k, tokens)[:, merit.argsort(descending=True, stable=True)].flatten()
        else:
            arrivals = merit.T.flatten().argsort(descending=True, stable=True)
        queue, order = ids.T.flatten()[arrivals].sort(stable=True)
        slots = arrivals[order]
    late = places - torch.searchsorted(queue, queue) >= capacity
    return torch.empty_like(late).scatter_(0, slots, late).view(top_k, tokens).T
