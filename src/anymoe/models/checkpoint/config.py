"""Reads a checkpoint's config, and finds every fault that it can show alone."""

import copy
import functools
import os
import threading
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig

from anymoe.limits import FIELDS, SETTINGS, read_model_config
from anymoe.models.checkpoint.folder import Folder, blaming, check_name
from anymoe.models.checkpoint.schemes import ADVICE
from anymoe.models.interface import projections
from anymoe.models.patch import find_experts
from anymoe.parallel.switching import remainder
from anymoe.shapes import TOP_K_KEYS

MODULES = 1 << 13  # the most that a model may have
COMPUTED = 1 << 27  # and the most elements in the buffers that it computes from its config, such as tables of positions


def read_config(folder: Folder, arguments: dict[str, Any]) -> PreTrainedConfig:
    """The config that `from_pretrained` would use with these arguments."""
    if isinstance(given := arguments.get("config"), PreTrainedConfig):
        return given
    # The rest may override the config's fields, as they do in `from_pretrained`.
    skipped = ("config", "dtype", "torch_dtype", "quantization_config")
    overrides = {name: value for name, value in arguments.items() if name not in skipped}
    if given and os.path.isfile(given):
        read_model_config(Path(given))
        with blaming(f"{given} is a config that transformers refuses"):
            return AutoConfig.from_pretrained(given, **overrides)
    folder = Folder(os.fspath(given), arguments) if given else folder
    unread = f"{folder.source} is not a folder, and cannot be read from the hub"
    try:
        path = folder.find("config.json")
    except OSError as error:
        raise OSError(f"{unread}: {error}") from error
    if not path and (rest := remainder(Path(folder.name("")))):
        raise FileNotFoundError(f"a save to {folder.source} was cut short: move the files of {rest} into that folder")
    if not path and not arguments.get("gguf_file"):
        refuse_gguf(folder)
    if not path and folder.local:
        raise FileNotFoundError(f"{folder.source} has no config.json, so it is not a transformers checkpoint")
    stored = read_model_config(path) if path else {}
    others = stored.get("configuration_files", [])  # transformers may prefer one
    if not (others or overrides.get("trust_remote_code") or "model_type" in overrides):
        _check_model_type(folder.name("config.json"), stored)
    for name in others if isinstance(others, list) else [others]:
        if other := folder.find(check_name(name, (".json",), folder.name("config.json"))):
            read_model_config(other)
    if held := None if others else stored.get("quantization_config"):
        overrides["quantization_config"] = {}  # it may be long, and transformers formats a config that it has read
    try:
        with blaming(f"{folder.name('config.json')} is a config that transformers refuses"):
            config = AutoConfig.from_pretrained(folder.readable(), **overrides)
    except OSError as error:
        if folder.local:
            raise
        raise OSError(f"{unread}: {error}") from error
    if held:
        config.quantization_config = held
    return config


def refuse_gguf(folder: Folder) -> None:
    """For a folder or a hub name that has no config, or no weights that we read."""
    if any(Path(folder.name("")).glob("*.gguf")) if folder.local else "gguf" in folder.source.lower():
        raise FileNotFoundError(
            f"{folder.source} lacks config.json or safetensors weights, and anymoe does not read GGUF: {ADVICE}"
        )


def _check_model_type(path: str, stored: dict[str, Any]) -> None:
    if not isinstance(kind := stored.get("model_type"), str) or kind in transformers.CONFIG_MAPPING:
        return
    ways = ["upgrade transformers, if a later release has it"]
    names = stored.get("architectures")
    saved = getattr(transformers, str(names[0]), None) if isinstance(names, list) and names else None
    if known := getattr(saved, "config_class", None):
        ways.insert(0, f"pass config=transformers.{known.__name__}.from_pretrained(name), as it has that architecture")
    if stored.get("auto_map"):
        ways.append("pass trust_remote_code=True, if the checkpoint's own code uses transformers' experts interface")
    lacking = f"{path} has the model_type {kind!r}, which transformers {transformers.__version__} lacks"
    raise ValueError(f"{lacking}: {'; or '.join(ways)}")


def unquantized(config: PreTrainedConfig) -> PreTrainedConfig:
    """A deep copy without the `quantization_config`, which may be long."""
    plain = copy.copy(config)
    vars(plain).pop("quantization_config", None)
    return copy.deepcopy(plain)


def check_generation_config(folder: Folder) -> None:
    """transformers passes over a file that it cannot parse, and so loses the end tokens."""
    if settings := folder.read("generation_config.json", (SETTINGS[0], FIELDS)):
        with blaming(f"{folder.name('generation_config.json')} has settings that transformers refuses"):
            GenerationConfig.from_dict(settings)


def build_empty(path: str, config: PreTrainedConfig, trusted: bool) -> tuple[Any, Any]:
    """The class that loads the checkpoint, and its model on the meta device. `path` is the config's."""
    thread, modules = threading.get_ident(), 0

    def count(*_: Any) -> None:
        nonlocal modules
        if threading.get_ident() == thread and (modules := modules + 1) > MODULES:
            raise ValueError(f"it has over {MODULES:,} modules, but must have no more")

    with blaming(f"{path} describes a model that cannot be built"):
        saved = _saved_class(config)
        build = saved or functools.partial(AutoModelForCausalLM.from_config, trust_remote_code=trusted)
        with torch.device("meta"), nn.modules.module.register_module_module_registration_hook(count):
            model = build(unquantized(config))
    with blaming(path):
        stored = model.state_dict().keys()
        computed = {name: buffer.numel() for name, buffer in model.named_buffers() if name not in stored}
        if (total := sum(computed.values())) > COMPUTED:
            most = max(computed, key=computed.__getitem__)
            raise ValueError(f"{most} and its like have {total:,} elements, but must have at most {COMPUTED:,}")
        for module in find_experts(model).values():
            experts = getattr(module, projections(module)[1]).shape[0]
            _check_routing(getattr(module, "config", None) or config.get_text_config(decoder=True), experts)
    return saved or AutoModelForCausalLM, model


def _saved_class(config: PreTrainedConfig) -> Any:
    """The class that wrote the checkpoint, if transformers has it. An auto class may drop a head or a vision tower."""
    model_class = getattr(transformers, config.architectures[0], None) if config.architectures else None
    return model_class if type(config) is getattr(model_class, "config_class", None) else None


def _check_routing(config: PreTrainedConfig, experts: int) -> None:
    """No weight's shape depends on these, and with some wrong values a model runs and skips its experts."""
    fields = vars(config)
    for key in TOP_K_KEYS:
        if type(top_k := fields.get(key)) is int and not 1 <= top_k <= experts:
            raise ValueError(f"{key} is {top_k}, but must be from 1 to the number of experts, {experts}")
    groups, chosen = fields.get("n_group"), fields.get("topk_group")
    if type(groups) is type(chosen) is int and fields.get("topk_method") != "greedy":
        if groups < 1 or experts % groups:
            raise ValueError(f"n_group is {groups}, but must divide the number of experts, {experts}")
        if not 1 <= chosen <= groups:
            raise ValueError(f"topk_group is {chosen}, but must be from 1 to n_group, {groups}")
