"""The whole layer: router, routed experts and shared expert."""

import contextlib
import numbers
from typing import Any

import torch
from torch import Tensor, nn

from anymoe.nn.arguments import check_choice, check_factor, check_sizes
from anymoe.nn.beside import routed_plus_shared
from anymoe.nn.capacity import PRIORITIES, capacity_for, over_capacity
from anymoe.nn.experts import Experts, SharedExpert
from anymoe.nn.padding import as_mask, without_padding
from anymoe.nn.replicas import house_router
from anymoe.nn.router import Router, Routing
from anymoe.nn.stacks import AnyActivation


class MoE(nn.Module):
    """A Mixture-of-Experts feed-forward layer.

    Args:
        shared_intermediate: the width of an expert that every token visits; n shared experts are one of n times
            the width. 0 for none.
        capacity_factor: None drops nothing. Otherwise, as in Tutel, an expert takes at most
            `top_k * int(capacity_factor * ceil(T / num_experts))` slots of a call, and never fewer than `top_k`.
        priority: who keeps a slot at a full expert. First choices before second ones, and among those the earlier
            token ("position") or the one whose best score is higher ("score"); or the heaviest slots ("weight").
        activation, gated, bias, weight_input: as for `Experts`.
        precision: "fp8_rowwise" or "mxfp8" runs the routed experts' products in FP8.
        score, renormalize, groups, top_groups, group_score, scale, selection_bias: as for `Router`.
        balance, noise, cosine, temperature: likewise.
    """

    priority: str = "position"  # for pickles that lack it

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        top_k: int,
        *,
        shared_intermediate: int = 0,
        capacity_factor: float | None = None,
        priority: str = "position",
        activation: AnyActivation = "swiglu",
        gated: bool | None = None,
        bias: bool = False,
        weight_input: bool = False,
        precision: str | None = None,
        score: str = "softmax",
        renormalize: bool = False,
        groups: int = 1,
        top_groups: int | None = None,
        group_score: str = "top2",
        scale: float = 1.0,
        selection_bias: bool = False,
        balance: str = "batch",
        noise: float = 0.0,
        cosine: int | None = None,
        temperature: float = 0.5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if shared_intermediate != 0:
            check_sizes(shared_intermediate=shared_intermediate)
        check_factor("capacity_factor", capacity_factor)
        check_choice("priority", priority, PRIORITIES)
        self.capacity_factor, self.priority = capacity_factor, priority
        self.router = Router(
            hidden,
            num_experts,
            top_k,
            score=score,
            renormalize=renormalize,
            groups=groups,
            top_groups=top_groups,
            group_score=group_score,
            scale=scale,
            selection_bias=selection_bias,
            balance=balance,
            noise=noise,
            cosine=cosine,
            temperature=temperature,
            device=device,
            dtype=dtype,
        )
        kind: dict[str, Any] = {
            "activation": activation,
            "gated": gated,
            "bias": bias,
            "device": device,
            "dtype": dtype,
        }
        self.experts = Experts(
            hidden, intermediate, num_experts, weight_input=weight_input, precision=precision, **kind
        )
        self.shared_expert = SharedExpert(hidden, shared_intermediate, **kind) if shared_intermediate else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        house_router(self.router, self)

    def reset_parameters(self) -> None:
        for part in (self.router, self.experts, self.shared_expert):
            if part is not None:
                part.reset_parameters()

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        top_k: int | None = None,
        capacity_factor: float | None = None,
        ids: Tensor | None = None,
        return_routing: bool = False,
    ) -> Tensor | tuple[Tensor, Routing]:
        """The output [..., H] for x [..., H]; with `return_routing`, also its `Routing`, whose `ids` replay it.

        Args:
            mask: [...], True for a real token. Padding gives zeros, visits no expert, and is in no count or loss.
            top_k, capacity_factor: for this call, instead of the layer's. `math.inf` drops nothing.
        """
        mask, factor = as_mask(mask, x), self._factor(capacity_factor)
        x = without_padding(x, mask)
        # Only what is given, for a router of the user's own that takes none of it.
        given = {name: value for name, value in (("mask", mask), ("top_k", top_k)) if value is not None}
        if factor is not None and self.priority == "score":
            routing, merit = self.router(x, ids=ids, return_routing=return_routing, _with_best=True, **given)
        else:
            routing, merit = self.router(x, ids=ids, return_routing=return_routing, **given), None
        kept, weights = routing[:2]
        if factor is not None:
            slots = kept.reshape(-1, kept.shape[-1])
            merit = weights.detach().reshape(slots.shape) if self.priority == "weight" else merit
            capacity = capacity_for(slots, self.router.num_experts, factor, mask)
            dropped = over_capacity(slots, capacity, merit).reshape(kept.shape)
            guarded = weights.requires_grad and not torch.is_grad_enabled()  # see `reentrant.guard`
            with torch.enable_grad() if guarded else contextlib.nullcontext():
                kept, weights = kept.masked_fill(dropped, -1), weights.masked_fill(dropped, 0)
        if self.shared_expert is None:
            y = self.experts(x, kept, weights)
        else:
            y = without_padding(routed_plus_shared(self.experts, self.shared_expert, x, kept, weights), mask)
        # The returned ids keep the dropped slots: a replay needs them to renormalise as this call did.
        return (y, Routing(routing.ids, weights, *routing[2:])) if return_routing else y

    def _factor(self, given: float | None) -> float | None:
        """The capacity factor of a call, or None if it drops nothing."""
        factor = self.capacity_factor if given is None else given
        # From E on every token fits. Compiled code takes a float for finite, and would not notice `factor == math.inf`.
        if factor is None or (isinstance(factor, numbers.Real) and factor >= self.router.num_experts):
            return None
        check_factor("capacity_factor", factor)
        check_choice("priority", self.priority, PRIORITIES)
        return factor

    def extra_repr(self) -> str:
        shown = [] if self.capacity_factor is None else [f"capacity_factor={self.capacity_factor}"]
        return ", ".join(shown + [f"priority={self.priority!r}"] * (self.priority != "position"))
