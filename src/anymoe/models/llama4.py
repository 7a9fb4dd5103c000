"""Llama 4 is outside the experts interface: transformers runs every token through every expert, mostly times zero."""

from typing import Any

from torch import Tensor

from anymoe.models.gates import plain_gate
from anymoe.models.interface import PRECISION
from anymoe.models.known import change_class
from anymoe.models.private import Llama4TextExperts, Llama4TextMoe
from anymoe.nn.stacks import DESCRIBERS, Layout, run_experts
from anymoe.private.accelerate import OLD_FORWARD


class SparseLlama4Experts(Llama4TextExperts):
    """Takes the routing, as the experts of other families do."""

    def forward(self, hidden_states: Tensor, ids: Tensor, weights: Tensor, **pairs: Any) -> Tensor:
        return run_experts(self, self._layout(), hidden_states, ids, weights, **pairs)

    def _layout(self) -> Layout:
        return Layout(plain_gate(self), True, transposed=True, weight_input=True, precision=getattr(self, PRECISION))


DESCRIBERS.append(lambda module: module._layout() if isinstance(module, SparseLlama4Experts) else None)


class SparseLlama4Moe(Llama4TextMoe):
    """Runs only the chosen experts."""

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)  # [T,E], zero but for the chosen
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(x) + self.experts(x, ids, weights), logits


def experts_of(block: Any) -> Any:
    """They may be within PEFT's wrappers."""
    experts = block.experts
    return experts.get_base_layer() if hasattr(experts, "get_base_layer") else experts


def replaceable(block: Any) -> bool:
    """Whether this is a Llama 4 block whose code nothing but accelerate or we have altered."""
    if type(block) is not Llama4TextMoe or type(experts_of(block)) is not Llama4TextExperts:
        return type(block) is SparseLlama4Moe
    return all("forward" not in vars(module) or OLD_FORWARD in vars(module) for module in (block, experts_of(block)))


def replace(block: Any) -> None:
    if type(block) is not SparseLlama4Moe:
        change_class(block, SparseLlama4Moe)
        change_class(experts_of(block), SparseLlama4Experts)
