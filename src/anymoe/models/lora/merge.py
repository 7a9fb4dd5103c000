"""Decodes a packed weight before PEFT merges into it: packing the sum again would round most of an update away."""

from typing import Any

from torch import nn

from anymoe.formats import Packed
from anymoe.models.interface import transposed
from anymoe.models.known import change_class
from anymoe.models.lora.forward import Method
from anymoe.models.lora.inject import STAND_IN, is_packed, put_stack
from anymoe.models.quantizer import Quantizer
from anymoe.nn.linear import PackedLinear
from anymoe.nn.stacks import SHARDING


def _merges(layer: Any, names: list[str] | None) -> bool:
    return any(name in layer.lora_A for name in (layer.active_adapters if names is None else names))


def _refuse_sharded(model: nn.Module) -> None:
    for layer in model.modules():
        if hasattr(type(layer), "get_param") and hasattr(layer.get_base_layer(), SHARDING):  # type: ignore[operator]
            raise ValueError(
                "the adapted experts are sharded, but merging needs them whole: save the adapter, and merge "
                "anymoe.load(folder) in one process"
            )


def merge_adapter(original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
    """Refuses before any layer has changed."""
    _refuse_sharded(self)
    original(self, *args, **kwargs)


def merge_stack(original: Method, self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    _refuse_sharded(self)
    experts = self.get_base_layer()
    if isinstance(packed := getattr(experts, self.parameter_name), Packed) and _merges(self, adapter_names):
        weight = packed.unpack(experts.get_buffer(STAND_IN).dtype)
        put_stack(experts, self.parameter_name, weight.mT.contiguous() if transposed(experts) else weight)
    original(self, safe_merge, adapter_names)


def merge_linear(original: Method, self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
    layer = self.get_base_layer()
    if isinstance(layer, PackedLinear) and _merges(self, adapter_names):
        _decode_linear(layer)
    original(self, safe_merge, adapter_names)


def _decode_linear(layer: Any) -> None:
    """Changes the class rather than the object, so that its hooks stay."""
    weight = nn.Parameter(layer.weight, requires_grad=False)
    del layer.packed, layer.stand_in
    change_class(layer, nn.Linear)
    layer.weight = weight


def merge_and_unload(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A model with nothing packed left is an ordinary one, which `save_pretrained` takes."""
    _refuse_sharded(self)
    model = original(self, *args, **kwargs)
    if isinstance(quantizer := getattr(model, "hf_quantizer", None), Quantizer) and not is_packed(model):
        quantizer.leave(model)
    return model
