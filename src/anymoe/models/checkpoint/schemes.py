"""Tells from a checkpoint's config how its maker has packed and named the weights."""

from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from anymoe.limits import read_json


class Scheme(NamedTuple):
    """A format, and what a maker adds to a weight's name for each of its tensors."""

    format: str
    codes: str
    scales: str
    global_scale: str | None = None
    divides: bool = False  # whether the global scale is a divisor


SCHEMES = {
    "modelopt NVFP4": Scheme("nvfp4", "", "_scale", "_scale_2"),
    "compressed-tensors NVFP4": Scheme("nvfp4", "_packed", "_scale", "_global_scale", divides=True),
    "MXFP4": Scheme("mxfp4", "_blocks", "_scales"),
    "block FP8": Scheme("fp8_block", "", "_scale_inv"),
    "compressed-tensors block FP8": Scheme("fp8_block", "", "_scale"),
}

# For quantizing activations and the KV cache, which stay in the model's dtype here.
UNUSED_KEYS = r"[._]((input|output|activation|[qkv]|kv|prob)(_global)?_scale|[kv]_bias)$"


def declared(config: PreTrainedConfig) -> dict[str, Any] | None:
    """The config's `quantization_config`. A multimodal model may keep it with its language model."""
    parts = (config, config.get_text_config(decoder=True))
    return next((dict(saved) for part in parts if (saved := getattr(part, "quantization_config", None))), None)


def read_modelopt_file(path: Path) -> dict[str, Any] | None:
    """hf_quant_config.json, in the form that config.json has. None if it says that the weights are not quantized."""
    saved = read_json(path)
    if not isinstance(fields := saved.get("quantization", saved), dict):
        raise OSError(f"{path} has a quantization that is {fields!r}, but must be an object")
    return {"quant_method": "modelopt", **fields} if fields.get("quant_algo", True) else None


def find_scheme(saved: dict[str, Any]) -> str:
    """The key in `SCHEMES` for a `quantization_config`.

    Lists of ignored layers are not read: makers spell them in many ways, and the tensors tell the same without doubt.
    """
    method = saved.get("quant_method") or ("modelopt" if "quant_algo" in saved else "an unnamed method")
    detail = ""
    if method == "mxfp4":
        return "MXFP4"
    if method == "fp8":
        block, element = saved.get("weight_block_size"), saved.get("fmt") or "e4m3"
        if block in ([128, 128], (128, 128)) and element == "e4m3":
            return "block FP8"
        detail = f" (fmt {element}, weight_block_size {block})"
    elif method in ("modelopt", "modelopt_fp4"):
        fields = saved.get("quantization") or saved
        algorithm, block = fields.get("quant_algo"), fields.get("group_size") or 16
        if algorithm in ("NVFP4", "W4A16_NVFP4") and block == 16:
            return "modelopt NVFP4"
        detail = f" (quant_algo {algorithm}, group_size {block})"
    elif method == "compressed-tensors":
        kinds = _compressed_kinds(saved)
        if len(kinds) == 1 and (name := f"compressed-tensors {kinds[0]}") in SCHEMES:
            return name
        detail = f" ({' and '.join(kinds) or 'no config_groups'})"
    raise ValueError(f"the model is quantized with {method}{detail}, but anymoe reads only {', '.join(SCHEMES)}")


def _compressed_kinds(saved: dict[str, Any]) -> list[str]:
    """All that compressed-tensors has done to the weights."""
    kinds = set()
    for group in (saved.get("config_groups") or {}).values():
        weights, packing = group.get("weights") or {}, group.get("format") or saved.get("format")
        bits, block = weights.get("num_bits"), weights.get("block_structure") or weights.get("group_size")
        if (packing, bits, block) == ("nvfp4-pack-quantized", 4, 16):
            kinds.add("NVFP4")
        elif (weights.get("type"), bits, block) == ("float", 8, [128, 128]):
            kinds.add("block FP8")
        else:
            kinds.add(f"{packing}, {bits}-bit {weights.get('type')} by {weights.get('strategy')}")
    if saved.get("transform_config"):  # the weights are right only for rotated activations
        kinds.add("a transform_config")
    if (saved.get("sparsity_config") or {}).get("format", "dense") != "dense":
        kinds.add("a sparsity_config")
    return sorted(kinds)
