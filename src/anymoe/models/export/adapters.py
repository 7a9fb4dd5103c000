"""Merges adapters into weights that come one layer at a time.

The adapters are loaded as always, with all their checks, but into a model whose own weights take no memory.
"""

import os
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from anymoe.models.checkpoint.folder import Folder, blaming
from anymoe.models.export.schemes import State
from anymoe.models.interface import transposed
from anymoe.models.lora.folder import KEEP_WEIGHTS, check_lora, load_lora
from anymoe.models.patch import patch
from anymoe.nn.adapters import load_adapters, open_adapters, read_adapters
from anymoe.nn.stacks import ADAPTER

_SAVED = "_anymoe_saved"  # on a weight that PEFT's file has replaced


def check_mergeable(adapters: str) -> None:
    """From the config and the header, before any weights are downloaded."""
    if os.path.isfile(adapters):
        open_adapters(adapters)
        return
    saved = check_lora(Folder(adapters, {}))
    if (start := saved.get("init_lora_weights", True)) not in KEEP_WEIGHTS:
        raise ValueError(
            f"init_lora_weights in {adapters} is {start!r}, which also changed the model's weights: save it as plain "
            "LoRA, with PEFT's path_initial_model_for_weight_conversion"
        )
    for option in ("alora_invocation_tokens", "layer_replication", "arrow_config", "kasa_config"):
        if saved.get(option):
            raise ValueError(f"{option} is set in {adapters}, but must not be if the adapters are to be merged")


class Adapters:
    """Keys are the model's own, as they are without PEFT's wrappers."""

    def __init__(self, empty: Any, among_weights: dict[str, tuple[Any, str]], others: list[str]) -> None:
        """It takes over `empty`, a model on the meta device. `others` are files of ours and one folder of PEFT's."""
        self._modules = dict(empty.named_modules(remove_duplicate=False))
        self._layers: dict[nn.Module, list[Any]] = defaultdict(list)  # PEFT's, by the module that they adapt
        if not (among_weights or others):
            return
        _hollow(patch(empty, norms=False, routers=False))
        if among_weights:
            read_adapters(empty, among_weights, empty.name_or_path, freeze=True)
        for source in others:
            if os.path.isfile(source):
                load_adapters(empty, source)
            else:
                self._find_layers(load_lora(empty, Folder(source, {})))

    def _find_layers(self, model: Any) -> None:
        copies = {}
        for module in model.modules():
            if hasattr(module, "get_base_layer") and hasattr(type(module), "merge"):
                self._layers[module.get_base_layer()].append(module)
            elif isinstance(saved := getattr(module, "modules_to_save", None), nn.ModuleDict):
                for name, original in module.get_submodule("original_module").named_modules():
                    copies[original] = saved["default"].get_submodule(name)
        self._modules = {name: copies.get(module, module) for name, module in self._modules.items()}

    def saved(self, key: str) -> Tensor | None:
        """The weight itself, if it was trained and saved with the adapters."""
        module, attribute = self._place(key)
        weight = getattr(module, attribute)
        return weight.detach() if hasattr(weight, _SAVED) else None

    def factors(self, key: str) -> list[tuple[Tensor, Tensor]]:
        """A stack's update is the sum of `b @ a` over these, with b [E,N,r] and a [E,r,K]."""
        module, attribute = self._place(key)
        pairs = []
        for layer in self._layers.get(module, ()):
            if layer.parameter_name == attribute:
                left, right, scale = layer.get_delta_factors("default")
                pairs.append((right.mT, left.mT * scale) if transposed(module) else (left, right * scale))
        if (adapter := getattr(module, ADAPTER, None)) is not None:
            part = "down" if attribute == "down_proj" else "gate_up"
            pairs.append((getattr(adapter, f"{part}_b").float(), getattr(adapter, f"{part}_a").float() * adapter.scale))
        return pairs

    def merge(self, state: State) -> State:
        """What changes of these weights, in fp32. They must include all of each module's but its stacks."""
        changed = {key: saved for key in state if (saved := self.saved(key)) is not None}
        places: dict[nn.Module, dict[str, str]] = defaultdict(dict)
        for key in state:
            module, attribute = self._place(key)
            places[module][attribute] = key
        for module, keys in places.items():
            layers = [one for one in self._layers.get(module, ()) if getattr(one, "parameter_name", "weight") in keys]
            if not layers:
                continue
            held = {name: weight for name, weight in module.named_parameters(recurse=False) if name in keys}
            for name in held:
                value = changed.get(keys[name], state[keys[name]])
                setattr(module, name, nn.Parameter(value.to(torch.float32, copy=True), requires_grad=False))
            with blaming(f"the adapter of {next(iter(keys.values()))} cannot be merged"):
                for layer in layers:
                    layer.merge()
            for name, blank in held.items():
                changed[keys[name]] = getattr(module, name).detach()
                setattr(module, name, blank)
        return changed

    def _place(self, key: str) -> tuple[nn.Module, str]:
        name, _, attribute = key.rpartition(".")
        return self._modules[name], attribute


def _hollow(model: nn.Module) -> None:
    """Each tensor becomes one element on the CPU, until a state dict brings its values. Tied ones stay tied."""
    blanks: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, tensor in _own_tensors(module):
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            blank = torch.ones((), dtype=dtype, device="cpu").expand(tensor.shape)
            blank = nn.Parameter(blank, requires_grad=False) if isinstance(tensor, nn.Parameter) else blank
            setattr(module, name, blanks.setdefault(tensor, blank))
        module.register_load_state_dict_pre_hook(_make_room)


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _make_room(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, tensor in _own_tensors(module):
        if prefix + name in state:
            tensor.data = tensor.new_empty(tensor.shape)
            setattr(tensor, _SAVED, True)
