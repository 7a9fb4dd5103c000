"""Reads from a checkpoint's config what its tensors cannot tell, and refuses what anymoe would decode wrongly.

Lists of layers are not read: makers spell them in many ways, and the tensors tell each layer's format without doubt.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from anymoe.limits import read_json

Block = tuple[int, int]  # the rows and columns that share a scale
Fields = dict[str, Any]

# For quantizing activations and the KV cache, which stay in the model's dtype here.
UNUSED_KEYS = r"[._]((input|output|activation|[qkv]|kv|prob)(_global)?_scale|[kv]_bias)$"
ADVICE = 'load the 16-bit model that it was made from, with quantize="int4" or "nvfp4" to keep it small'
_MODELOPT = {"NVFP4": 16, "W4A16_NVFP4": 16, "MXFP8": 32, "FP8": None, "FP8_PER_CHANNEL_PER_TOKEN": None}  # and groups
# With any of these, the weights are right only for rotated activations, or with corrections that are stored apart.
_TRANSFORMS = ("transform_config", "rotation_config", "spinquant_config", "rotation", "adapter")
_AUTO_ROUND = {"auto_round:auto_gptq": "gptq", "auto_round:auto_awq": "awq"}  # by `packing_format`
_AUTO_ROUND |= dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2")
_WEIGHTS_ALONE = ("awq", "gptq", "gptaq", "qronos", "smooth", "autosmoothquant")  # of Quark's algorithms


class Scheme(NamedTuple):
    """What holds for all quantized weights of a checkpoint."""

    method: str  # "gptq_v2" stands apart from "gptq"
    blocks: tuple[Block, ...] = ()  # those that the config names
    symmetric: bool | None = None  # whether all INT4 zero points are 8. None leaves it to each weight's tensors

    @property
    def has_qweights(self) -> bool:
        return self.method in ("awq", "gptq", "gptq_v2")


class _Unsupported(Exception):
    """With the settings at fault."""


def declared(config: PreTrainedConfig) -> Fields | None:
    """The config's `quantization_config`. A multimodal model may keep it with its language model."""
    parts = (config, config.get_text_config(decoder=True))
    return next((dict(saved) for part in parts if (saved := getattr(part, "quantization_config", None))), None)


def read_modelopt_file(path: Path) -> Fields | None:
    """hf_quant_config.json, in the form that config.json has. None if it says that the weights are not quantized."""
    saved = read_json(path)
    if not isinstance(fields := saved.get("quantization", saved), dict):
        raise OSError(f"{path} has a quantization that is {fields!r}, but must be an object")
    return {"quant_method": "modelopt", **fields} if fields.get("quant_algo", True) else None


def find_scheme(saved: Fields) -> Scheme:
    """The scheme of a `quantization_config`."""
    unnamed = "modelopt" if "quant_algo" in saved else "anymoe" if "anymoe" in saved else "an unnamed method"
    method = saved.get("quant_method") or unnamed
    try:
        if method in _READERS:
            _allow(saved, **dict.fromkeys(_TRANSFORMS, (None,)))
            return _READERS[method](saved)
        detail = ""
    except _Unsupported as error:
        detail = f" ({error})"
    readable = "NVFP4, MXFP4, INT4, FP8 and MXFP8 weights, in the layouts that its docs list"
    raise ValueError(f"the model is quantized with {method}{detail}, but anymoe reads only {readable}: {ADVICE}")


def _allow(fields: Fields, **allowed: tuple[Any, ...]) -> None:
    """Strings are compared without case, and None stands for a field that is absent or empty."""
    for name, values in allowed.items():
        value = fields.get(name)
        if ((value.lower() if isinstance(value, str) else value) or None) not in values:
            raise _Unsupported(f"a {name}" if isinstance(value, dict | list) else f"{name} {value}")


def _block(name: str, value: Any) -> tuple[Block, ...]:
    """From a block's sides or a group's size. Packed weights have a scale for each 32 columns at most."""
    if value in (None, -1):
        return ()
    sides = tuple(value) if isinstance(value, list | tuple) else (1, value)
    if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides) or sides[1] % 32:
        raise _Unsupported(f"{name} {value}")
    return (sides,)


def _gather(method: str, blocks: list[Block], symmetric: set[bool | None]) -> Scheme:
    if len(distinct := tuple(dict.fromkeys(blocks))) > 64:
        raise _Unsupported(f"{len(distinct)} sizes of group")
    return Scheme(method, distinct, symmetric.pop() if len(symmetric) == 1 else None)


def _own(saved: Fields) -> Scheme:
    _allow(saved, anymoe=(1,))  # the layout's version
    return Scheme("anymoe")


def _fp8(saved: Fields) -> Scheme:
    _allow(saved, fmt=(None, "e4m3", "e4m3fn", "float8_e4m3fn"))
    if saved.get("quant_algo"):  # modelopt has quantized it further
        _modelopt(saved)
    return Scheme(saved["quant_method"], _block("weight_block_size", saved.get("weight_block_size")))


def _modelopt(saved: Fields) -> Scheme:
    fields = saved.get("quantization") or saved
    mixed = fields.get("quant_algo") == "MIXED_PRECISION"
    for layer in (fields.get("quantized_layers") or {}).values() if mixed else [fields]:
        algorithm, group = layer.get("quant_algo"), layer.get("group_size")
        if algorithm not in _MODELOPT or (group and _MODELOPT[algorithm] not in (None, group)):
            raise _Unsupported(f"quant_algo {algorithm}, group_size {group}")
    return Scheme("modelopt")


def _compressed(saved: Fields) -> Scheme:
    if (saved.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _Unsupported("a sparsity_config")
    if not (groups := saved.get("config_groups")):
        raise _Unsupported("no config_groups")
    blocks: list[Block] = []
    symmetric: set[bool | None] = set()
    for group in groups.values():
        if not (weights := group.get("weights")):  # it is for activations alone
            continue
        packing, kind = group.get("format") or saved.get("format"), (weights.get("num_bits"), weights.get("type"))
        size = "block_structure" if weights.get("block_structure") else "group_size"
        packed = packing in ("pack-quantized", "mixed-precision", None)
        if kind == (4, "int") and packed and weights.get("strategy") != "tensor":
            _allow(weights, actorder=(None, "weight", "static"))
            symmetric.add(weights.get("symmetric"))
        elif kind == (4, "float") and weights.get(size) in (16, 32):
            continue
        elif kind != (8, "float"):
            raise _Unsupported(f"{packing}, {kind[0]}-bit {kind[1]} by {weights.get('strategy')}")
        blocks += _block(size, weights.get(size))
    return _gather("compressed-tensors", blocks, symmetric)


def _awq(saved: Fields) -> Scheme:
    _allow(saved, bits=(None, 4), w_bit=(None, 4), version=(None, "gemm"), format=(None, "gemm"))
    _allow(saved, pack_method=(None, "reorder"))
    size = saved.get("group_size", saved.get("q_group_size"))
    return Scheme("awq", _block("group_size", size), False if saved.get("zero_point", True) else None)


def _gptq(saved: Fields) -> Scheme:
    versions = (None, "gptq", "gptq_v2")
    _allow(saved, checkpoint_format=versions, format=versions, is_marlin_format=(None,))
    blocks: list[Block] = []
    symmetric: set[bool | None] = set()
    overrides: list[Fields] = [{}, *(saved.get("dynamic") or {}).values()]  # for the layers that a pattern matches
    for changes in overrides:
        layer = {name: saved.get(name) for name in ("bits", "group_size", "desc_act", "sym")} | changes
        _allow(layer, bits=(4, 16) if changes else (4,))
        if layer["group_size"] != -1 and not saved.get("static_groups"):
            _allow(layer, desc_act=(None,))  # the columns of a group lie apart
        blocks += _block("group_size", layer["group_size"])
        symmetric.add(layer["sym"])
    version = saved.get("checkpoint_format") or saved.get("format") or "gptq"
    return _gather(version.lower(), blocks, symmetric)


def _auto_round(saved: Fields) -> Scheme:
    _allow(saved, packing_format=tuple(_AUTO_ROUND))
    blocks: list[Block] = []
    symmetric: set[bool | None] = set()
    overrides: list[Fields] = [{}, *(saved.get("extra_config") or {}).values()]
    for changes in overrides:
        layer = {name: saved.get(name) for name in ("bits", "group_size", "data_type", "sym")} | changes
        if layer["bits"] not in (16, 32):
            _allow(layer, bits=(4,), data_type=(None, "int"))
            blocks += _block("group_size", layer["group_size"])
            symmetric.add(layer["sym"])
    return _gather(_AUTO_ROUND[saved["packing_format"].lower()], blocks, symmetric)


def _quark(saved: Fields) -> Scheme:
    _allow(saved.get("export") or {}, weight_format=(None, "real_quantized"))
    for algorithm in saved.get("algo_config") or ():
        if algorithm.get("name") not in _WEIGHTS_ALONE:
            raise _Unsupported(f"the algorithm {algorithm.get('name')}")
    blocks: list[Block] = []
    for weight in _quark_weights(saved):
        _allow(weight, dtype=("fp4", "fp8_e4m3"))
        if weight["dtype"] == "fp4":
            _allow(weight, group_size=(32,), scale_format=("e8m0",))
        elif weight.get("qscheme") == "per_channel":
            _allow(weight, ch_axis=(None,))
        size = "block_size" if weight.get("block_size") else "group_size"
        blocks += _block(size, weight.get(size))
    return _gather("quark", blocks, set())


def _quark_weights(saved: Fields) -> Iterator[Fields]:
    others = (saved.get(name) or {} for name in ("layer_quant_config", "layer_type_quant_config"))
    for layer in (saved.get("global_quant_config"), *(layer for table in others for layer in table.values())):
        if isinstance(weight := (layer or {}).get("weight"), list):
            raise _Unsupported("weights that are quantized in two stages")
        if weight:
            yield weight


_READERS: dict[str, Callable[[Fields], Scheme]] = {
    "mxfp4": lambda _: Scheme("mxfp4"),
    "fp8": _fp8,
    "mxfp8": _fp8,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "compressed-tensors": _compressed,
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "quark": _quark,
    "anymoe": _own,
}
