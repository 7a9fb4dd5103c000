"""The whole layer: router, routed experts and shared expert."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from anymoe.nn.arguments import check_factor, check_sizes
from anymoe.nn.balance import over_capacity
from anymoe.nn.experts import Experts, SharedExpert
from anymoe.nn.router import Router, Routing
from anymoe.nn.stacks import AnyActivation


class MoE(nn.Module):
    """A Mixture-of-Experts feed-forward layer.

    Args:
        shared_intermediate: the width of an expert that every token visits; n shared experts are one of n times
            the width. 0 for none.
        capacity_factor: None drops nothing. Otherwise, as in Tutel, an expert takes at most
            `top_k * int(capacity_factor * ceil(T / num_experts))` slots of a call, and never fewer than `top_k`.
        activation, gated, bias, weight_input: as for `Experts`.
        precision: "fp8_rowwise" runs the routed experts' products in FP8.
        score, renormalize, groups, top_groups, group_score, scale, selection_bias: as for `Router`.
    """

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        top_k: int,
        *,
        shared_intermediate: int = 0,
        capacity_factor: float | None = None,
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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if shared_intermediate != 0:
            check_sizes(shared_intermediate=shared_intermediate)
        check_factor("capacity_factor", capacity_factor)
        self.capacity_factor = capacity_factor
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

    def reset_parameters(self) -> None:
        for part in (self.router, self.experts, self.shared_expert):
            if part is not None:
                part.reset_parameters()

    def forward(
        self, x: Tensor, *, ids: Tensor | None = None, return_routing: bool = False
    ) -> Tensor | tuple[Tensor, Routing]:
        """The output [..., H] for x [..., H]; with `return_routing`, also its `Routing`, whose `ids` replay it."""
        routing = self.router(x, ids=ids, return_routing=return_routing)
        kept, weights = routing[:2]
        if self.capacity_factor is not None:
            slots = kept.reshape(-1, self.router.top_k)
            dropped = over_capacity(slots, self.router.num_experts, self.capacity_factor).reshape(kept.shape)
            guarded = weights.requires_grad and not torch.is_grad_enabled()  # see `reentrant.guard`
            with torch.enable_grad() if guarded else contextlib.nullcontext():
                kept, weights = kept.masked_fill(dropped, -1), weights.masked_fill(dropped, 0)
        y = self.experts(x, kept, weights)
        if self.shared_expert is not None:
            y = y + self.shared_expert(x)
        # The returned ids keep the dropped slots: a replay needs them to renormalise as this call did.
        return (y, Routing(routing.ids, weights, *routing[2:])) if return_routing else y

    def extra_repr(self) -> str:
        return "" if self.capacity_factor is None else f"capacity_factor={self.capacity_factor}"
