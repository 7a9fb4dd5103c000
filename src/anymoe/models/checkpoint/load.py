"""Opens a checkpoint with transformers, and refuses the ones that it would open wrongly."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedConfig, PreTrainedModel

from anymoe.formats.codes import find_format
from anymoe.limits import without_gc
from anymoe.models.checkpoint import sample
from anymoe.models.checkpoint.config import build_empty, check_generation_config, read_config, refuse_gguf, unquantized
from anymoe.models.checkpoint.files import gather_weights, list_entries
from anymoe.models.checkpoint.fit import EXPERT, Destinations, check_fit, check_report
from anymoe.models.checkpoint.folder import HUB_ARGUMENTS, Folder, blaming
from anymoe.models.checkpoint.hub import fetch_headers
from anymoe.models.checkpoint.manifest import Manifest
from anymoe.models.checkpoint.room import Room
from anymoe.models.checkpoint.schemes import Scheme, declared, find_scheme, read_modelopt_file
from anymoe.models.checkpoint.weight import Entry, Weight
from anymoe.models.lora.folder import CONFIG, check_lora, load_lora
from anymoe.models.patch import patch
from anymoe.models.private import get_model_conversion_mapping
from anymoe.models.quantizer import PackedConfig
from anymoe.nn.adapters import read_adapters
from anymoe.nn.stacks import ADAPTER

_EXPANDED = ("fp8", "mxfp4")  # the methods that transformers can expand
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
    for name in ("split", "replicated", "transport", "gradients"):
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
    config = read_config(folder, arguments)
    scheme, expands = read_scheme(folder, config, arguments)
    loader, empty = build_empty(folder.name("config.json"), config, arguments["trust_remote_code"])
    if arguments.get("generation_config") is None:
        check_generation_config(folder)
    given = arguments
    if ours := bool((scheme and not expands) or quantize or shard):
        if adapted:  # transformers would add the adapter before the experts are there
            raise ValueError(f"{source} holds a model and {CONFIG}, but to pack or shard it they need a folder each")
        packing = PackedConfig(scheme=scheme, quantize=quantize)
        arguments = _through_quantizer(config, packing, arguments)

    # So is all that the headers can tell: first those on the hub, and then those of the files that are read.
    weights = []
    if not given.get("gguf_file"):
        check_before_download(folder, config, empty, scheme, ours, given, quantize)
        weights = check_weights(folder, config, empty, scheme, ours, given, assemble=ours)
    if weights:
        arguments |= {"force_download": False}  # they are fresh
    adapters = adapters_among(empty, weights, given.get("key_mapping"))
    model, report = _from_pretrained(loader, folder, arguments)
    report["unexpected_keys"] = [key for key in report["unexpected_keys"] if not (adapters and _of_adapter(key))]
    check_report(source, report)
    if ours:
        quantizer = model.hf_quantizer
        check_report(source, report | {"mismatched_keys": quantizer.mismatched(model)})
        quantizer.fill(model, (lambda read: shard(patch(model), _read=read)) if shard else None)
    if not shard:
        patch(model)
    if adapters:
        read_adapters(model, {key: (w.codes.file, w.name) for key, w in adapters.items()}, source, freeze=True)
    return model


def _load_with_lora(folder: Folder, **arguments: Any) -> Any:
    saved = check_lora(folder)
    if not isinstance(base := saved.get("base_model_name_or_path"), str) or not base:
        raise ValueError(f"base_model_name_or_path in {folder.name(CONFIG)} is {base!r}, but must name the model")
    arguments = arguments | {"subfolder": "", "revision": saved.get("revision")}  # the caller's are the adapter's
    if not Folder(os.path.expanduser(base), arguments).find("config.json"):
        raise FileNotFoundError(f"{base}, which {folder.name(CONFIG)} names as its model, has no config.json")
    return load_lora(load(base, **arguments), folder)


def _of_adapter(key: str) -> bool:
    return key.split(".")[-2:-1] == [ADAPTER] and key.endswith(("_a", "_b", ".scale"))


def adapters_among(empty: Any, weights: list[Weight], key_mapping: Any) -> dict[str, Weight]:
    """What `add_adapters` made and `save_pretrained` wrote among the weights, by name in the model."""
    if not (found := [w for w in weights if _of_adapter(w.name) and w.codes.path.endswith(".safetensors")]):
        return {}
    find = Destinations(empty, get_model_conversion_mapping(empty, key_mapping), False)
    return {key: weight for weight in found if (key := find(weight.name).target) not in find.state}


@without_gc()
def check_before_download(
    folder: Folder,
    config: PreTrainedConfig,
    empty: Any,
    scheme: Scheme | None,
    ours: bool,
    arguments: dict[str, Any],
    quantize: str | None,
) -> None:
    if folder.local:
        return
    named, extra = getattr(config, "transformers_weights", None), getattr(type(config), "extra_files", ())
    cut = _cut(folder, config, arguments)
    if entries := fetch_headers(folder, arguments, named, extra, Room(empty, cut)):
        judge = _Judge(folder.source, empty, scheme, arguments.get("key_mapping"), ours, cut, quantize)
        judge.by_sample(entries, assemble=ours)
        judge.in_full(entries, assemble=ours)


@without_gc()
def check_weights(
    folder: Folder,
    config: PreTrainedConfig,
    empty: Any,
    scheme: Scheme | None,
    ours: bool,
    arguments: dict[str, Any],
    assemble: bool = False,
) -> list[Weight]:
    """Returns them. If there are none, transformers says which files it looked for.

    With `assemble`, experts that `Manifest` will refuse may be refused here already.
    """
    room = Room(empty, cut := _cut(folder, config, arguments))
    paths, index = folder.weights(arguments, getattr(config, "transformers_weights", None), room.index)
    if not paths:
        refuse_gguf(folder)
    if not paths or (not paths[0].endswith(".safetensors") and arguments.get("weights_only") is False):
        return []
    extra = [str(path) for path in map(folder.find, getattr(type(config), "extra_files", ())) if path]
    if not (entries := list_entries(paths + extra, index, room)):
        raise OSError(f"{paths[0]} holds no tensors, but must hold the model's weights")
    judge = _Judge(folder.source, empty, scheme, arguments.get("key_mapping"), ours, cut, None)
    judge.by_sample(entries, assemble=assemble and paths[0].endswith(".safetensors"))
    return judge.in_full(entries, assemble=False)


class _Judge(NamedTuple):
    source: str
    empty: Any
    scheme: Scheme | None
    key_mapping: Any
    ours: bool
    cut: bool
    quantize: str | None

    def by_sample(self, entries: dict[str, Entry], assemble: bool) -> None:
        """Finds the faults of a large checkpoint sooner. Where each expert is a module, none stands for another."""
        if len(entries) >= sample.MANY and not any(map(EXPERT.search, self.empty.state_dict())):
            taken = sample.take_sample(entries)
            self.in_full(taken.entries, assemble, taken)

    def in_full(self, entries: dict[str, Entry], assemble: bool, taken: sample.Sample | None = None) -> list[Weight]:
        weights = gather_weights(entries, self.scheme)
        adapters = {weight.name for weight in adapters_among(self.empty, weights, self.key_mapping).values()}
        plain = [weight for weight in weights if weight.name not in adapters] or weights
        check_fit(self.source, self.empty, plain, self.key_mapping, ours=self.ours, cut=self.cut, sampled=bool(taken))
        if assemble:
            conversions = get_model_conversion_mapping(self.empty, self.key_mapping)
            try:
                Manifest(self.empty, weights, conversions, self.quantize, taken)
            except ValueError as error:
                raise ValueError(f"{self.source} {error}") from None
        return weights


def _cut(folder: Folder, config: PreTrainedConfig, arguments: dict[str, Any]) -> bool:
    """Whether the caller's arguments, or a config of their own, ask for fewer layers than config.json has."""
    if "num_hidden_layers" in arguments:
        return True
    saved = folder.read("config.json") or {}
    text = saved["text_config"] if isinstance(saved.get("text_config"), dict) else saved
    layers, wanted = text.get("num_hidden_layers"), getattr(config.get_text_config(), "num_hidden_layers", None)
    return not saved or (isinstance(layers, int) and isinstance(wanted, int) and wanted < layers)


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


def read_scheme(folder: Folder, config: PreTrainedConfig, arguments: dict[str, Any]) -> tuple[Scheme | None, bool]:
    """How the files are packed, and whether the caller has asked transformers to expand them."""
    with blaming(named := folder.name("config.json")):
        saved = declared(config)
    if not saved and (path := folder.find("hf_quant_config.json")):
        saved, named = read_modelopt_file(path), str(path)
    if not saved:
        return None, False
    with blaming(named):
        if (
            getattr(arguments.get("quantization_config"), "dequantize", False)
            and saved.get("quant_method") in _EXPANDED
        ):
            return Scheme(saved["quant_method"]), True
        return find_scheme(saved), False
