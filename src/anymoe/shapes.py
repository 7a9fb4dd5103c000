"""The MoE layers of real models: their sizes, weight layout and routing."""

from dataclasses import dataclass, field
from typing import Any

from anymoe.activation import Activation


@dataclass(frozen=True)
class Shape:
    """One model's routed experts."""

    hidden: int
    intermediate: int
    experts: int
    top_k: int
    activation: str | Activation = "swiglu"
    biased: bool = False
    transposed: bool = False  # the weights are stored [E,H,2I] and [E,I,H]
    interleaved: bool = False
    weight_input: bool = False
    selection_bias: bool = False
    routing: dict[str, Any] = field(default_factory=dict)  # keyword arguments of `anymoe.route`


_RENORMALIZED = {"renormalize": True}
_DEEPSEEK_V3 = {"score": "sigmoid", "renormalize": True, "groups": 8, "top_groups": 4, "scale": 2.5}
_GPT_OSS: dict[str, Any] = {
    "activation": "gpt_oss",
    "biased": True,
    "transposed": True,
    "interleaved": True,
    "routing": _RENORMALIZED,
}
_LLAMA_4: dict[str, Any] = {"transposed": True, "weight_input": True, "routing": {"score": "sigmoid"}}

PRESETS = {
    "deepseek-v3": Shape(7168, 2048, 256, 8, selection_bias=True, routing=_DEEPSEEK_V3),
    "deepseek-v3-ep8": Shape(7168, 2048, 32, 8),  # the experts that one of eight ranks holds
    "deepseek-v2-lite": Shape(2048, 1408, 64, 6),
    "qwen3-30b": Shape(2048, 768, 128, 8, routing=_RENORMALIZED),
    "qwen3-235b": Shape(4096, 1536, 128, 8, routing=_RENORMALIZED),
    "llama4-maverick": Shape(5120, 8192, 128, 1, **_LLAMA_4),
    "llama4-maverick-tp4": Shape(5120, 2048, 128, 1, **_LLAMA_4),  # a quarter of each expert's width
    "mixtral": Shape(4096, 14336, 8, 2, routing=_RENORMALIZED),
    "gpt-oss-20b": Shape(2880, 2880, 32, 4, **_GPT_OSS),
    "gpt-oss-120b": Shape(2880, 2880, 128, 4, **_GPT_OSS),
    "olmoe": Shape(2048, 1024, 64, 8),
    "granite-1b": Shape(1024, 512, 32, 8, routing=_RENORMALIZED),
}
