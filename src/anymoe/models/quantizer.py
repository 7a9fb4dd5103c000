"""Takes experts and packed layers out of `from_pretrained`'s hands, through its quantizer hooks.

The quantizer has a name of its own, and only `load` asks for it: what `from_pretrained` does with the same files
elsewhere stays as it is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.hooks import add_hook_to_module
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from anymoe.formats import Packed
from anymoe.models.checkpoint.assemble import Assembly
from anymoe.models.checkpoint.files import list_weights
from anymoe.models.checkpoint.manifest import HIDDEN, Manifest
from anymoe.models.checkpoint.schemes import UNUSED_KEYS, Scheme
from anymoe.models.interface import NAME, on_anymoe, on_interface
from anymoe.models.private import (
    IGNORED_IF_STORED,
    IS_QUANTIZED,
    ConversionOps,
    InformedQuantizer,
    WeightRenaming,
    get_device,
)
from anymoe.nn.linear import PackedLinear
from anymoe.ops.arguments import FLOATS
from anymoe.private.accelerate import HOOK

_PROXY = "_anymoe_proxy_"  # begins the name of the buffer that stands for an assembly in a device map


@dataclass
class PackedConfig(QuantizationConfigMixin):
    quant_method: Any = NAME
    scheme: Scheme | None = None  # the files'
    quantize: str | None = None


class _Rename(WeightRenaming):
    """By a table: a large model has more keys than one pattern could list."""

    table: dict[str, str]

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.table.get(source_key, source_key), None


class _Decode(ConversionOps):
    """Runs last on a weight that transformers has read as codes, and gives it the values instead."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    def convert(self, input_dict: dict[str, Any], *_: Any, **context: Any) -> dict[str, Any]:
        like = next(iter(input_dict.values()))
        like = like[0] if isinstance(like, list) else like
        return {name: value.to(like) for name, value in self.manifest.decode(context["full_layer_name"]).items()}


@register_quantizer(NAME)
class Quantizer(InformedQuantizer):
    """`from_pretrained` loads all else and leaves the assemblies on the meta device. Then `fill` reads them."""

    quantization_config: PackedConfig
    is_trainable = is_qat_trainable = is_compileable = True  # packed weights are frozen, and gradients pass them
    manifest: Manifest | None = None

    def is_serializable(self) -> bool:
        return True  # by `checkpoint/save.py`

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Where the config names none, transformers takes that of the first tensor, which may be a code's."""
        if dtype == torch.float64:
            raise ValueError(f"dtype is {dtype}, but anymoe needs bf16, fp16 or fp32")
        return dtype if dtype in FLOATS else torch.bfloat16

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """The first hook that knows how the files' names become the model's, and the last before the device map."""
        (model, paths, device_map), config = vars(self).pop("loading"), self.quantization_config
        if not paths[0].endswith(".safetensors"):
            raise ValueError(f"{paths[0]} is pickled, but packing or sharding while loading needs safetensors")
        weights = list_weights(paths, config.scheme)
        try:
            self.manifest = Manifest(model, weights, weight_conversions, config.quantize)
        except ValueError as error:
            raise ValueError(f"{model.name_or_path} {error}") from None
        self.validate_environment(device_map=device_map)

        for assembly in self.manifest.assemblies.values():
            module, attribute = assembly.module, assembly.attribute
            delattr(module, attribute)
            setattr(module, attribute, assembly.blank)  # no longer in the state dict, but `_init_weights` finds it
            module.register_buffer(_PROXY + attribute, _proxy(assembly.empty()), persistent=False)
        ignored = {f"{HIDDEN}$", UNUSED_KEYS} if config.scheme else {f"{HIDDEN}$"}
        setattr(model, IGNORED_IF_STORED, {*(getattr(model, IGNORED_IF_STORED) or ()), *ignored})
        rename = _Rename(HIDDEN, HIDDEN)
        rename.table = self.manifest.renamed
        return [rename, *weight_conversions]

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return getattr(param, _PROXY, param.element_size())

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """accelerate brings an offloaded weight back for its own module's `forward`, and a `Packed` has none."""
        if not (self.manifest and isinstance(device_map, dict)):
            return
        offloaded = {"disk"} if set(map(str, device_map.values())) <= {"cpu", "disk"} else {"cpu", "disk"}
        for name in self.manifest.assemblies:
            if (device := str(get_device(device_map, name))) in offloaded:
                raise ValueError(
                    f"device_map puts {name} on {device!r}, but packed models cannot be offloaded: "
                    'give it more memory or more GPUs, or pass device_map="cpu"'
                )

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return bool(self.manifest and param_name in self.manifest.decoded)

    def get_quantize_ops(self) -> _Decode:
        assert self.manifest
        return _Decode(self.manifest)

    def mismatched(self, model: nn.Module) -> list[tuple[str, torch.Size, torch.Size]]:
        """transformers does not compare shapes when there is a quantizer."""
        assert self.manifest
        state, shapes = model.state_dict(), self.manifest.shapes
        return [(key, state[key].shape, shape) for key, shape in shapes.items() if state[key].shape != shape]

    def fill(self, model: nn.Module, shard: Callable[[Callable[..., Any]], Any] | None) -> None:
        """Read the assemblies. `shard` is given a reader, and takes over the experts."""
        assert self.manifest
        self.manifest.check_biases()
        assemblies, self.manifest = self.manifest.assemblies.values(), None  # the model keeps us, but no files
        proxies = {(a.module, a.attribute): (a, a.module.get_buffer(_PROXY + a.attribute)) for a in assemblies}
        for module, attribute in proxies:
            delattr(module, _PROXY + attribute)
        progress = logging.tqdm(total=len(proxies), desc="Loading experts")

        def read(module: nn.Module, attribute: str, experts: slice = slice(None)) -> Tensor | Packed:
            assembly, proxy = proxies[module, attribute]
            weight = assembly.read(experts, proxy.device)
            progress.update()
            return weight

        with progress:
            for assembly in assemblies:
                later = shard and assembly.blank.ndim == 3
                _put(model, assembly, assembly.empty() if later else read(assembly.module, assembly.attribute))
            if shard:
                shard(read)

        if not any(assembly.format for assembly in assemblies):
            self.leave(model)

    def leave(self, model: nn.Module) -> None:
        """Make a model that has nothing packed an ordinary one."""
        for part in model.modules():
            if isinstance(part, PreTrainedModel):
                self.remove_quantization_config(part)
                vars(part.config).pop(IS_QUANTIZED, None)


def _proxy(weight: Tensor | Packed) -> Tensor:
    """One element that `param_element_size` counts as all of the weight's bytes, and that lands on its device."""
    proxy = torch.empty(1, device="meta")
    setattr(proxy, _PROXY, sum(part.nbytes for part in (weight.buffers() if isinstance(weight, Packed) else [weight])))
    return proxy


def _check_implementation(module: Any, _: Any) -> None:
    if not on_anymoe(module) and any(isinstance(child, Packed) for child in module.children()):
        raise ValueError(f"{type(module).__name__} is packed, which only anymoe runs; call anymoe.patch again")


def _put(model: nn.Module, assembly: Assembly, weight: Tensor | Packed) -> None:
    module: Any = assembly.module
    if not isinstance(weight, Packed):
        setattr(module, assembly.attribute, nn.Parameter(weight))
    elif not isinstance(module, nn.Linear):
        setattr(module, assembly.attribute, weight.train(module.training))
        if assembly.attribute == "down_proj" and on_interface(module):
            module.register_forward_pre_hook(_check_implementation)
    else:
        layer = PackedLinear(weight, module.bias, assembly.blank.dtype).train(module.training)
        if hook := getattr(module, HOOK, None):  # which moves its inputs, under a device map
            add_hook_to_module(layer, hook)
        model.set_submodule(assembly.name.rpartition(".")[0], layer)
