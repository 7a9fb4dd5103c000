"""Opens a checkpoint with transformers, and refuses the ones that it would open wrongly."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedConfig, PreTrainedModel

from anymoe.formats.codes import find_format
from anymoe.models.checkpoint.config import unquantized
from anymoe.models.checkpoint.fit import check_report
from anymoe.models.checkpoint.folder import HUB_ARGUMENTS, Folder
from anymoe.models.checkpoint.judge import Judge, is_adapter_key
from anymoe.models.lora.folder import CONFIG, base_of, load_lora
from anymoe.models.patch import patch
from anymoe.models.quantizer import PackedConfig
from anymoe.nn.adapters import read_adapters
from anymoe.parallel.sharding import shard_experts

_SHARDING_ARGUMENTS = tuple(inspect.signature(shard_experts).parameters)[2:]  # after the module and the mesh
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

    FP4, INT4 and FP8 weights stay packed. Pickled weights need `use_safetensors=False`, and the checkpoint's
    own code needs `trust_remote_code=True`. A LoRA folder of PEFT's gives a `PeftModel` over the model that it names.

    Args:
        quantize: "nvfp4", "mxfp4", "int4", "fp8_block" or "mxfp8" packs a 16-bit model's experts as they are read.
        mesh: leave the model as `anymoe.parallel.shard_experts` would, whose keywords may be given too. Each rank
            keeps only its share as it reads.

    Raises:
        OSError: the model cannot be found or read.
        ValueError: it has no experts that anymoe can run, is quantized in another way, or does not fit its config.
    """
    source = os.path.expanduser(name_or_folder)
    arguments = {"trust_remote_code": False, "use_safetensors": True} | from_pretrained_arguments
    for name in ("experts_implementation", "ignore_mismatched_sizes", "output_loading_info"):
        if name in arguments:
            raise TypeError(f"load sets {name} itself; to choose it, call from_pretrained and then anymoe.patch")
    for name in ("precision", "norms", "routers"):
        if name in arguments:
            raise TypeError(f"load takes no {name}; give it to anymoe.patch")
    for name in _SHARDING_ARGUMENTS:
        if name in arguments and mesh is None:
            raise TypeError(f"{name} is given, but needs mesh, the ranks to shard the experts over")
    if quantize is not None:
        find_format(quantize, "quantize")
    shard = None if mesh is None else _take_sharding(mesh, arguments)

    # All that the config can tell is checked before any weights are downloaded.
    folder = Folder(source, arguments)
    adapted = folder.read(CONFIG) is not None
    if adapted and not folder.find("config.json"):
        return _load_with_lora(folder, quantize=quantize, mesh=mesh, **from_pretrained_arguments)
    judge = Judge(folder, arguments, quantize)
    if by_parts := bool((judge.scheme and not judge.expands) or quantize or shard):
        if adapted:  # transformers would add the adapter before the experts are there
            raise ValueError(f"{source} holds a model and {CONFIG}, but to pack or shard it they need a folder each")
        arguments = _through_quantizer(judge.config, PackedConfig(scheme=judge.scheme, quantize=quantize), arguments)

    # So is all that the headers can tell: first those on the hub, and then those of the files that are read.
    weights = []
    if not arguments.get("gguf_file"):
        judge.check_before_download(by_parts)
        weights = judge.check_files(by_parts, assemble=by_parts)
    if weights:
        arguments = arguments | {"force_download": False}  # they are fresh
    adapters = judge.adapters_among(weights)

    model, report = _from_pretrained(judge.loader, folder, arguments)
    report["unexpected_keys"] = [key for key in report["unexpected_keys"] if not (adapters and is_adapter_key(key))]
    check_report(source, report)
    if by_parts:
        quantizer = model.hf_quantizer
        check_report(source, report | {"mismatched_keys": quantizer.mismatched(model)})
        quantizer.fill(model, (lambda read: shard(patch(model), _read=read)) if shard else None)
    if not shard:
        patch(model)
    if adapters:
        read_adapters(model, {key: (w.codes.file, w.name) for key, w in adapters.items()}, source, freeze=True)
    return model


def _load_with_lora(folder: Folder, **arguments: Any) -> Any:
    base = base_of(folder, arguments)
    return load_lora(load(base.source, **arguments | base.hub_arguments), folder)


def _take_sharding(mesh: DeviceMesh, arguments: dict[str, Any]) -> Callable[..., Any]:
    """`shard_experts` with its keywords, which leave the arguments. The model goes to this rank's device."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}, but must be a DeviceMesh: see init_device_mesh")
    options = {name: arguments.pop(name) for name in _SHARDING_ARGUMENTS if name in arguments}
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
        kept = ("dtype", "torch_dtype", "device_map", "trust_remote_code", "use_safetensors", *HUB_ARGUMENTS)
        arguments = {name: value for name, value in arguments.items() if name in kept or not hasattr(config, name)}
    config = unquantized(config)
    vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
    return arguments | {"config": config, "quantization_config": packing}


def _from_pretrained(loader: Any, folder: Folder, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    source, readable = folder.source, folder.readable()
    # Or on a GPU transformers would fetch and run code from the hub, fail when offline, and take the norms from us.
    arguments = {"use_kernels": "kernel_config" in arguments} | arguments
    try:
        model, report = loader.from_pretrained(
            readable, output_loading_info=True, ignore_mismatched_sizes=True, **arguments
        )
    except RuntimeError as error:
        if "conversion of the weights" not in str(error):  # transformers gives this fault no type of its own
            raise
        raise ValueError(f"{source} has weights that do not fit together: see CONVERSION in the report") from error
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part.name_or_path == readable:
            part.name_or_path = part.config.name_or_path = source
    return model, report
