"""Tells which fused activation, if any, a transformers experts module computes.

The modules' flags do not describe their formulas, so a gate is known by the very function that computes it. Any other
gate is called as it is: slower, and right.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations

from anymoe.activation import Activation
from anymoe.models.private import GATE, default_gate

_FUNCTIONS = {
    nn.SiLU: "silu",
    nn.ReLU: "relu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.ReLUSquaredActivation: "relu2",
}
_remembered = functools.lru_cache(256)(Activation)


def _activation(function: str = "silu", **options: Any) -> Activation:
    """Every call of every layer asks for one, so it is built and checked once."""
    return Activation(function, **options) if torch.compiler.is_compiling() else _remembered(function, **options)


def _with_act_fn(module: Any, **options: Any) -> Activation | None:
    act_fn = module.act_fn
    function = "silu" if act_fn is F.silu else _FUNCTIONS.get(type(act_fn))
    return _activation(function, **options) if function else None


# Classes with a gate of their own. By name, which spares importing each family.
_GATES: dict[str, Callable[[Any], Activation | None]] = {
    "BeamExperts": _with_act_fn,
    "DeepseekV4Experts": lambda m: _with_act_fn(m, limit=m.limit),
    "Glm5NextTextExperts": lambda m: _activation(limit=m.swiglu_limit),
    "HYV4Experts": lambda m: _activation(limit=m.swiglu_limit),
    "HYV4VLExperts": lambda m: _activation(limit=m.swiglu_limit),
    "GptOssExperts": lambda m: _activation(limit=m.limit, alpha=m.alpha, up_offset=1.0),
    "OpenAIPrivacyFilterExperts": lambda m: _activation(limit=m.limit, alpha=m.alpha, up_offset=1.0),
    "MiniMaxM3VLExperts": lambda m: _activation(limit=m.swiglu_limit, alpha=m.swiglu_alpha, up_offset=1.0),
}


def plain_gate(module: Any) -> Activation | Callable[[Tensor], Tensor]:
    """`act_fn(gate) * up`."""

    def unfused(gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return module.act_fn(gate) * up

    return _with_act_fn(module) or unfused


def find_gate(module: Any) -> tuple[Activation | Callable[[Tensor], Tensor], bool]:
    """The `activation` and `interleaved` that make `anymoe.experts` compute what this module does."""
    if not module.has_gate:
        return _with_act_fn(module, gated=False) or module.act_fn, False
    kind = type(module)
    if GATE not in module.__dict__:  # else someone has replaced it on this one object
        if (gate := getattr(kind, GATE)) is default_gate:
            return _with_act_fn(module) or getattr(module, GATE), False
        known = kind.__name__ in _GATES and gate.__module__.startswith("transformers.models.")
        if known and (fused := _GATES[kind.__name__](module)):
            return fused, not module.is_concatenated
    return getattr(module, GATE), False
