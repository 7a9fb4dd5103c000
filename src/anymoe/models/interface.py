"""anymoe as an implementation of transformers' experts interface."""

from typing import Any

import torch
from torch import Tensor

from anymoe.models.gates import find_gate
from anymoe.models.private import EXPERTS_IMPLEMENTATION, ExpertsInterface, post_expert_norm
from anymoe.nn.stacks import DESCRIBERS, SHARDING, Layout, run_experts

NAME = "anymoe"
PRECISION = "_anymoe_precision"  # the attribute in which `patch` leaves it on an experts module


def projections(module: Any) -> tuple[str, str]:
    """The names of the module's two weights."""
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def transposed(module: Any) -> bool:
    """Whether the module's stacks are [E,in,out]. Llama 4's are, and have no flag."""
    return getattr(module, "is_transposed", True)


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **pairs: Any
) -> Tensor:
    """The weighted sum [T,H] of the chosen experts. Expert parallelism's sentinel id, E, is one that we skip."""
    layout = _layout(module)
    if not module.has_post_expert_norm:
        out = run_experts(module, layout, hidden_states, top_k_index, top_k_weights, **pairs)
        return out if out.dtype == hidden_states.dtype else out.to(hidden_states.dtype)

    # The norm stands between each expert and its weight, so every slot runs as a token of its own.
    (tokens, hidden), top_k = hidden_states.shape, top_k_index.shape[1]
    rows = hidden_states[:, None].expand(tokens, top_k, hidden).reshape(-1, hidden)
    ids = top_k_index.reshape(-1, 1)
    count = getattr(module, SHARDING).experts if hasattr(module, SHARDING) else module.down_proj.shape[0]
    skipped = (ids < 0) | (ids >= count)
    out = run_experts(module, layout, rows, ids, torch.ones_like(ids, dtype=torch.float32), **pairs)
    out = post_expert_norm(module)(out, ids.masked_fill(skipped, 0).flatten()).masked_fill(skipped, 0)
    return (out.view(tokens, top_k, hidden).float() * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _layout(module: Any) -> Layout:
    activation, interleaved = find_gate(module)
    return Layout(
        activation,
        module.has_gate,
        projections(module)[0],
        module.has_bias,
        module.is_transposed,
        module.has_gate and not module.is_concatenated if callable(activation) else interleaved,
        precision=getattr(module, PRECISION, None),
    )


def on_interface(module: Any) -> bool:
    """Whether `use_experts_implementation` set this module up, and no subclass has replaced the forward it made."""
    flags = ("has_gate", "has_bias", "is_transposed", "config")
    return all(hasattr(module, flag) for flag in flags) and hasattr(type(module).forward, "__wrapped__")


def on_anymoe(module: Any) -> bool:
    """Whether the module's config chooses our implementation."""
    return getattr(module.config, EXPERTS_IMPLEMENTATION) == NAME


def _describe(module: Any) -> Layout | None:
    return _layout(module) if on_interface(module) and on_anymoe(module) else None


DESCRIBERS.append(_describe)
ExpertsInterface.register(NAME, experts_forward)
