"""The MoE layers of real models: their sizes, weight layout and routing.

A config.json is read as plain JSON: that is quick, and needs no code for the model.
"""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from anymoe.activation import NAMED, Activation
from anymoe.limits import read_model_config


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

TOP_K_KEYS = (
    "num_experts_per_tok",
    "experts_per_token",
    "moe_top_k",
    "moe_topk",
    "moe_k",
    "top_k_experts",
    "num_experts_per_token",
)
# Each family's spelling, the most specific first: `intermediate_size` is often that of the dense layers.
_KEYS = {
    "experts": ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"),
    "top_k": TOP_K_KEYS,
    "hidden": ("moe_latent_size", "routed_expert_hidden_size", "d_model", "hidden_size"),
    "intermediate": ("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size", "ffn_hidden_size"),
}
_ACTIVATION_KEYS = ("mlp_hidden_act", "hidden_act", "hidden_activation")
_FUNCTIONS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_FUNCTIONS["situ"] = "silu"  # no kernel fuses Kimi K3's gate, so one of the same shape stands in for it
_ALIASES = {
    "moe_router_activation_func": "scoring_func",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
}
# What some families fix in their code rather than in their config.
_LIKE = {"gpt_oss": "gpt-oss-20b", "llama4_text": "llama4-maverick", "llama4": "llama4-maverick"}
_SIGMOID = {"deepseek_v3", "deepseek_v32", "glm4_moe", "nemotron_h", "minimax_m2", "lfm2_moe", "afmoe", "dots1"}
_SIGMOID |= {"kimi_linear", "minimax_m3_vl", "minimax_m3_vl_text"}
_UNGATED = {"nemotron_h"}


def find_shape(name_or_folder: str | os.PathLike[str]) -> Shape:
    """The preset with this name, or the shape in this folder's config.json."""
    name = os.fspath(name_or_folder)
    if name.lower() in PRESETS:
        return PRESETS[name.lower()]
    if not os.path.exists(name):
        raise ValueError(f"{name!r} is neither a folder nor a preset; the presets are {', '.join(PRESETS)}")
    file = Path(name, "config.json") if os.path.isdir(name) else Path(name)
    try:
        config = read_model_config(file)
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}" if error.strerror else str(error)) from None
    try:
        return _read(config | (config.get("text_config") or {}) | (config.get("ffn_config") or {}))
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"cannot take a model's shape from {file}: {error}") from None


def _size(config: dict[str, Any], keys: tuple[str, ...]) -> int:
    key = next((key for key in keys if config.get(key) is not None), None)
    if key is None:
        raise ValueError(f"an MoE model's config has one of {', '.join(keys)}, and this has none")
    given = config[key]
    sizes = given if isinstance(given, list) and given else [given]  # some give one for each layer
    if not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError(f"{key} is {given!r}, but must be a positive integer")
    return max(sizes)


def _activation(config: dict[str, Any], family: Any) -> Activation:
    function = next((config[key] for key in _ACTIVATION_KEYS if config.get(key)), "silu")
    limit = config.get("swiglu_limit") or None
    if function == "swigluoai" or str(family).startswith("minimax_m3"):  # transformers saves that family's as "silu"
        usual = NAMED["gpt_oss"]
        return replace(usual, limit=limit or usual.limit, alpha=config.get("swiglu_alpha") or usual.alpha)
    return Activation(_FUNCTIONS.get(function, function), family not in _UNGATED, limit)


def _read(config: dict[str, Any]) -> Shape:
    config = {ours: config[theirs] for theirs, ours in _ALIASES.items() if theirs in config} | config
    sizes: dict[str, Any] = {field: _size(config, keys) for field, keys in _KEYS.items()}
    if sizes["top_k"] > sizes["experts"]:
        raise ValueError(f"it chooses {sizes['top_k']} of {sizes['experts']} experts")
    family = config.get("model_type")
    if family in _LIKE:
        return replace(PRESETS[_LIKE[family]], **sizes)
    sigmoid = config.get("scoring_func", "sigmoid" if family in _SIGMOID else "softmax") == "sigmoid"
    routing: dict[str, Any] = {
        "score": "sigmoid" if sigmoid else "softmax",
        "renormalize": bool(config.get("norm_topk_prob", True)),
        "scale": float(config.get("routed_scaling_factor") or 1),
    }
    if (config.get("n_group") or 1) > 1 and config.get("topk_method") != "greedy":
        groups, chosen = _size(config, ("n_group",)), _size(config, ("topk_group",))
        if sizes["experts"] % groups or chosen > groups:
            raise ValueError(f"it chooses {chosen} of {groups} equal groups of {sizes['experts']} experts")
        routing |= {"groups": groups, "top_groups": chosen}
        routing |= {"group_score": "top2" if sigmoid else "max"}
    return Shape(**sizes, activation=_activation(config, family), selection_bias=sigmoid, routing=routing)
