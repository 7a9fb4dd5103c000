"""Opens a checkpoint with transformers, and refuses the ones that it would open wrongly."""

import copy
import functools
import inspect
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from anymoe.formats.codes import find_format
from anymoe.models.checkpoint.files import open_file
from anymoe.models.checkpoint.schemes import SCHEMES, declared, find_scheme, read_modelopt_file
from anymoe.models.patch import find_experts, patch
from anymoe.models.private import file_or_none
from anymoe.models.quantizer import PackedConfig
from anymoe.nn.stacks import ADAPTER

_QUANTIZER_KEY = re.compile(r"[._](scales?|scale_inv|scale_2|packed|blocks|qweight|zero_point|g_idx)$")
_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# These make transformers read or cut the experts itself.
_RIVAL_ARGUMENTS = ("quantization_config", "distributed_config", "tp_plan", "tp_size", "device_mesh", "gguf_file")


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    quantize: str | None = None,
    mesh: DeviceMesh | None = None,
    **from_pretrained_arguments: Any,
) -> PreTrainedModel:
    """A model from the Hugging Face hub or a folder, as the class that saved it, with its experts on anymoe.

    NVFP4, MXFP4 and block FP8 weights stay packed. Pickled weights need `use_safetensors=False`, and the checkpoint's
    own code needs `trust_remote_code=True`.

    Args:
        quantize: "nvfp4", "mxfp4" or "fp8_block" packs an unquantized model's experts as they are read.
        mesh: leave the model as `anymoe.parallel.shard_experts` would, whose keywords may be given too. Each rank
            keeps only its share as it reads.

    Raises:
        OSError: the model cannot be found or read.
        ValueError: it has no experts that anymoe can run, is quantized in another way, or lacks some of its weights.
    """
    source = os.path.expanduser(name_or_folder)
    arguments = {"trust_remote_code": False, "use_safetensors": True} | from_pretrained_arguments
    for name in ("experts_implementation", "ignore_mismatched_sizes", "output_loading_info"):
        if name in arguments:
            raise TypeError(f"load sets {name} itself; to choose it, call from_pretrained and then anymoe.patch")
    for name in ("precision", "norms"):
        if name in arguments:
            raise TypeError(f"load takes no {name}; give it to anymoe.patch")
    for name in ("split", "replicated", "transport", "gradients"):
        if name in arguments and mesh is None:
            raise TypeError(f"{name} is given, but needs mesh, the ranks to shard the experts over")
    if quantize is not None:
        find_format(quantize, "quantize")
    shard = None if mesh is None else _take_sharding(mesh, arguments)

    # All that the config can tell is checked before any weights are downloaded.
    config = read_config(source, arguments)
    scheme = _read_scheme(source, config, quantize, arguments)
    model_class = _saved_class(config)
    _check_config(source, config, model_class, arguments["trust_remote_code"])
    if ours := bool(scheme or quantize or shard):
        packing = PackedConfig(scheme=scheme, quantize=None if scheme else quantize)
        arguments = _through_quantizer(config, packing, arguments)

    generation = _read_generation_config(source, arguments)
    model, report = _from_pretrained(model_class or AutoModelForCausalLM, source, arguments)
    _check_complete(source, report)
    if generation and model.can_generate():
        model.generation_config = model.generation_config.from_dict(generation)
    if not ours:
        return patch(model)
    quantizer = model.hf_quantizer
    _check_complete(source, report | {"mismatched_keys": quantizer.mismatched(model)})
    if not shard:
        quantizer.fill(model, None)
        return patch(model)
    quantizer.fill(model, lambda read: shard(patch(model), _read=read))
    return model


def _check_config(source: str, config: PreTrainedConfig, model_class: Any, trusted: bool) -> None:
    """Builds the model without weights."""
    build = model_class or functools.partial(AutoModelForCausalLM.from_config, trust_remote_code=trusted)
    try:
        with torch.device("meta"):
            model = build(copy.deepcopy(config))
    except KeyError as error:  # an activation or a kind of rotary embedding, for instance
        raise ValueError(f"{source} has a config that names {error}, which transformers does not know") from error
    find_experts(model)


def _take_sharding(mesh: DeviceMesh, arguments: dict[str, Any]) -> Callable[..., Any]:
    """`shard_experts` with its keywords, which leave the arguments. The model goes to this rank's device."""
    from anymoe.parallel.sharding import shard_experts

    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}, but must be a DeviceMesh: see init_device_mesh")
    options = {name: arguments.pop(name) for name in inspect.signature(shard_experts).parameters if name in arguments}
    device = torch.empty(0, device=mesh.device_type).device
    given = arguments.get("device_map")
    if given is not None and str(given) not in (device.type, str(device), str(device.index)):
        raise ValueError(f"device_map is {given!r}, but with a mesh must be left out, or be this rank's {device}")
    arguments["device_map"] = device
    return functools.partial(shard_experts, mesh=mesh, **options)


def _through_quantizer(config: PreTrainedConfig, packing: PackedConfig, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments for `from_pretrained`. It must not see the maker's `quantization_config`, which would prevail."""
    for name in _RIVAL_ARGUMENTS:
        if arguments.get(name) is not None:
            raise ValueError(f"{name} is given, but cannot be combined with packed weights, quantize or mesh")
    if not isinstance(arguments.get("config"), PreTrainedConfig):  # then the overrides are in the config already
        kept = ("dtype", "torch_dtype", "device_map", "trust_remote_code", "use_safetensors", *_HUB_ARGUMENTS)
        arguments = {name: value for name, value in arguments.items() if name in kept or not hasattr(config, name)}
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    return arguments | {"config": config, "quantization_config": packing}


def _from_pretrained(loader: Any, source: str, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    try:
        return loader.from_pretrained(source, output_loading_info=True, ignore_mismatched_sizes=True, **arguments)
    except SafetensorError as error:  # which does not say of which file
        if config := _find_file(source, "config.json", arguments):
            for path in sorted(Path(config).parent.glob("*.safetensors")):
                open_file(str(path))
        raise OSError(f"{source} has a damaged or incomplete safetensors file: {error}") from error
    except json.JSONDecodeError as error:  # config.json has been read already
        raise OSError(f"{source} has a damaged or incomplete index of its shards: {error}") from error
    except RuntimeError as error:
        if "conversion of the weights" not in str(error):  # transformers gives this fault no type of its own
            raise
        raise ValueError(f"{source} has weights that do not fit together: see CONVERSION in the report") from error


def _find_file(source: str, name: str, arguments: dict[str, Any]) -> str | None:
    return file_or_none(source, name, **{key: arguments[key] for key in _HUB_ARGUMENTS if key in arguments})


def read_config(source: str, arguments: dict[str, Any]) -> PreTrainedConfig:
    """The config that `from_pretrained` would use with these arguments."""
    if isinstance(given := arguments.get("config"), PreTrainedConfig):
        return given
    if os.path.isfile(source):
        raise NotADirectoryError(f"{source} is a file, but must be the checkpoint's folder")
    local = os.path.isdir(source)
    if not local and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise FileNotFoundError(f"{source!r} is neither a folder nor a hub name like 'owner/model'")
    if local and not given:
        folder = os.path.join(source, arguments.get("subfolder", ""))
        if not os.path.isfile(os.path.join(folder, "config.json")):
            raise FileNotFoundError(f"{source} has no config.json, so it is not a transformers checkpoint")
        check_json(folder, "config.json")
    # The rest may override the config's fields, as they do in `from_pretrained`.
    skipped = ("config", "dtype", "torch_dtype", "quantization_config")
    overrides = {name: value for name, value in arguments.items() if name not in skipped}
    try:
        return AutoConfig.from_pretrained(given or source, **overrides)
    except (StrictDataclassError, AttributeError) as error:  # the second is for an unknown dtype
        raise ValueError(f"{source} has a config that transformers refuses: {error}") from error
    except OSError as error:
        if local or given:
            raise
        raise OSError(f"{source} is not a folder, and cannot be read from the hub: {error}") from error


def _read_generation_config(source: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """transformers passes over a `generation_config.json` that it cannot parse, and so loses the end tokens."""
    path = Path(source, arguments.get("subfolder", ""), "generation_config.json")
    if arguments.get("generation_config") is not None or not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise OSError(f"{path} must be JSON, with an object of settings: {error}") from error


def check_json(folder: str, pattern: str) -> None:
    """Name a file that transformers cannot parse, and the cause. It gives at most one of the two."""
    for path in sorted(Path(folder).glob(pattern)):
        try:
            json.loads(path.read_text("utf-8"))
        except ValueError as error:
            raise OSError(f"{path} must be JSON, saved as UTF-8 without a byte order mark: {error}") from error


def _saved_class(config: PreTrainedConfig) -> Any:
    """The class that wrote the checkpoint, if transformers has it. An auto class may drop a head or a vision tower."""
    model_class = getattr(transformers, config.architectures[0], None) if config.architectures else None
    return model_class if model_class and type(config) is model_class.config_class else None


def _read_scheme(source: str, config: PreTrainedConfig, quantize: str | None, arguments: dict[str, Any]) -> str | None:
    """How the files are packed. None also where the caller has asked transformers to expand them."""
    saved, named = declared(config), source
    if not saved and (path := _find_file(source, "hf_quant_config.json", arguments)):
        saved, named = read_modelopt_file(path), f"by its hf_quant_config.json, {source}"
    expands = getattr(arguments.get("quantization_config"), "dequantize", False)
    if not saved or (expands and saved.get("quant_method") in ("fp8", "mxfp4")):
        return None
    scheme = find_scheme(named, saved)
    if quantize not in (None, SCHEMES[scheme].format):
        raise ValueError(f"quantize is {quantize!r}, but must be left out, since {source} is already in {scheme}")
    return scheme


def _check_complete(source: str, report: dict[str, Any]) -> None:
    """transformers fills what it does not find with random numbers, and drops scales that it does not expect."""
    faults = {
        "holds adapters, which must be in a file of their own, as anymoe.nn.save_adapters writes it": [
            key for key in report["unexpected_keys"] if key.endswith(f".{ADAPTER}.down_a")
        ],
        "has quantized weights that its config does not declare": [
            key for key in report["unexpected_keys"] if _QUANTIZER_KEY.search(key)
        ],
        "has weights of the wrong shape": [
            f"{key} is {list(got)} and must be {list(needed)}" for key, got, needed in report["mismatched_keys"]
        ],
        "lacks weights": list(report["missing_keys"]),
    }
    for fault, keys in faults.items():
        if keys:
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            raise ValueError(f"{source} {fault}: {', '.join(sorted(keys)[:3])}{more}")
