"""How compressed-tensors stores and declares a packed matrix, and which of its ways hold ours exactly."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anymoe.formats import Packed

State = dict[str, Tensor]

TILE = 128  # FP8's blocks are this high and wide
_FORMATS = {
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "int4": "pack-quantized",
    "fp8_block": "float-quantized",
    "mxfp8": "mxfp8-quantized",
}
_ROUTED = r".*\.experts\.\d+\."


class Scheme(NamedTuple):
    """One of our formats, in the words of compressed-tensors."""

    format: str
    strategy: str
    group_size: int | None = None
    symmetric: bool = True


def exact_schemes(packed: Packed, parts: int = 1) -> list[Scheme]:
    """Those that give back these very weights. Each of an expert's `parts` is stored as a matrix of its own."""
    format, scales = packed.format, packed.scales.unflatten(1, (parts, -1))
    if format == "nvfp4":
        assert packed.global_scales is not None
        return [Scheme(format, "tensor_group", 16)] * _even(packed.global_scales.unflatten(1, (parts, -1)), 2)
    if format == "fp8_block":
        tiled = all(_even(rows, 2) for rows in scales.split(TILE, 2))
        return [Scheme(format, "channel")] * _even(scales, 3) + [Scheme(format, "block")] * tiled
    if format == "int4" and packed.zeros is not None:  # GPTQ's may be 16
        return [Scheme(format, "group", packed.block, False)] * bool(packed.zeros.max() < 16)
    return [Scheme(format, "group", packed.block)]


def _even(scales: Tensor, dim: int) -> bool:
    return bool((scales == scales.narrow(dim, 0, 1)).all())


def stored(matrix: Packed, scheme: Scheme) -> State:
    """The tensors of one matrix [1,N,K], by the last part of their names."""
    codes, scales = matrix.codes[0], matrix.scales[0]
    match scheme.format:
        case "nvfp4":
            assert matrix.global_scales is not None
            return {
                "weight_packed": codes,
                "weight_scale": scales.view(torch.float8_e4m3fn),
                "weight_global_scale": _divisor(matrix.global_scales[0, :1]),
            }
        case "mxfp4":
            return {"weight_packed": codes, "weight_scale": scales}
        case "int4":
            shape = torch.tensor(matrix.shape[1:], device="cpu")
            tensors = {"weight_packed": codes.view(torch.int32), "weight_scale": scales, "weight_shape": shape}
            if matrix.zeros is not None:  # eight rows' in a word
                zeros = F.pad(matrix.zeros[0].T, (0, -len(codes) % 8))
                pairs = (zeros[:, ::2] | zeros[:, 1::2] << 4).flatten()
                tensors["weight_zero_point"] = pairs.view(torch.int32).view(len(zeros), -1).T
            return tensors
    scales = {"block": scales[::TILE], "channel": scales[:, :1], "group": scales}[scheme.strategy]
    return {"weight": codes.view(torch.float8_e4m3fn), "weight_scale": scales}


def _divisor(factor: Tensor) -> Tensor:
    """Not every fp32 number is the reciprocal of another."""
    return 1 / factor if (1 / (1 / factor)).equal(factor) else 1 / factor.double()


def declare(quantized: dict[str, Scheme], plain: list[str]) -> dict[str, Any]:
    """The `quantization_config` for the layers with these names.

    vLLM and SGLang rename and fuse layers, and SGLang looks for the experts' scheme under "Linear". So where the
    routed experts are all that is quantized, the config tells them from the rest without naming a layer.
    """
    targets: dict[Scheme, dict[str, None]] = defaultdict(dict)
    for name, scheme in quantized.items():
        targets[scheme][_pattern(name)] = None
    routed = {bool(re.match(_ROUTED, name)) for name in quantized} | {not re.match(_ROUTED, name) for name in plain}
    groups = [_group(scheme, list(names) if len(targets) > 1 else ["Linear"]) for scheme, names in targets.items()]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": [f"re:(?!{_ROUTED})"] if all(routed) else sorted({"lm_head", *map(_pattern, plain)} - {*quantized}),
    }


def _pattern(name: str) -> str:
    """One for all experts of a layer, which engines ask about under names of their own."""
    expert = re.fullmatch(r"(.*\.experts\.)\d+\.\w+", name)
    return rf"re:{re.escape(expert[1])}\d+\." if expert else name


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    format, strategy, group_size, symmetric = scheme
    numbers: dict[str, Any] = {"num_bits": 8 if "fp8" in format else 4, "type": "int" if format == "int4" else "float"}
    weights = numbers | {"strategy": strategy, "group_size": group_size, "symmetric": symmetric, "dynamic": False}
    activations = None
    if format == "fp8_block":  # the engines have no kernel for FP8 experts that leaves activations alone
        by = {"strategy": "group", "group_size": TILE} if strategy == "block" else {"strategy": "token"}
        activations = numbers | by | {"symmetric": True, "dynamic": True}
        weights["block_structure"] = [TILE, TILE] if strategy == "block" else None
    elif format != "int4":
        weights["scale_dtype"] = "torch.float8_e4m3fn" if format == "nvfp4" else "torch.uint8"
    return {"targets": targets, "format": _FORMATS[format], "weights": weights, "input_activations": activations}
