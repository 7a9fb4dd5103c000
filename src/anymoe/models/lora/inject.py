"""Shows PEFT a packed model as the decoded one while it chooses its targets, so both get the same adapters and keys."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from anymoe.formats import Packed
from anymoe.models.interface import on_interface, projections, transposed
from anymoe.models.llama4 import SparseLlama4Experts
from anymoe.models.lora import dropout
from anymoe.models.lora.folder import KEEP_WEIGHTS
from anymoe.models.lora.forward import Method
from anymoe.nn.adapters import MIXED, has_adapters
from anymoe.nn.experts import Experts
from anymoe.nn.linear import PackedLinear
from anymoe.nn.stacks import SHARDING, layout_of, shapes_of
from anymoe.parallel.sharded import sharded_modules, shares_of

STAND_IN = "_anymoe_stand_in"  # an empty buffer of packed experts, which follows the model's casts and so gives a dtype


def is_packed(model: nn.Module) -> bool:
    return any(isinstance(module, Packed) for module in model.modules())


def inject(original: Method, self: Any, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    config = self.peft_config[adapter_name]
    _check_unmixed(model, config)
    _check_sharded(model, config)
    _check_own_experts(model, config)
    dropout.allow(model, config)
    with _as_decoded(model) if is_packed(model) and _check_packed(model, config) else contextlib.nullcontext():
        return original(self, model, adapter_name, *args, **kwargs)


def inject_unpacked(why: str, original: Method, self: Any, model: Any, adapter_name: str, *args: Any, **kw: Any) -> Any:
    """For a release of PEFT that we cannot follow, which would pass over packed weights."""
    _check_unmixed(model, self.peft_config[adapter_name])
    stacks = getattr(self.peft_config[adapter_name], "target_parameters", None)
    if is_packed(model) or (stacks and sharded_modules(model)):
        raise ImportError(f"packed or sharded weights need peft 0.22 or later: {why}")
    return original(self, model, adapter_name, *args, **kw)


def stack_weight(original: Method, self: Any) -> Any:
    """PEFT reads the shape, dtype and device of the weight that it adapts."""
    experts, weight = self.get_base_layer(), original(self)
    if not hasattr(experts, SHARDING):
        return _blank(experts, weight, weight.shape) if isinstance(weight, Packed) else weight
    if (layout := layout_of(experts)) is None:
        raise ValueError(f"{type(experts).__name__} is sharded, which only anymoe runs; call anymoe.patch again")
    if self.parameter_name not in (layout.first, "down_proj"):
        raise ValueError(f"target_parameters names {self.parameter_name}, but of sharded experts must name only stacks")
    return _blank(experts, weight, shapes_of(experts, layout)[self.parameter_name == "down_proj"])


def put_stack(experts: nn.Module, name: str, weight: Tensor) -> None:
    """In place of a `Packed`, and in transformers' order of the parameters, on which PEFT's keys depend."""
    delattr(experts, name)
    setattr(experts, name, nn.Parameter(weight, requires_grad=False))
    held = dict(experts.named_parameters(recurse=False))
    for key in sorted(held, key=lambda key: (key.startswith("down"), key.endswith("bias"))):
        delattr(experts, key)
        setattr(experts, key, held[key])


def _check_unmixed(model: nn.Module, config: Any) -> None:
    if not config.inference_mode and has_adapters(model):
        raise ValueError(MIXED)


def _check_sharded(model: nn.Module, config: Any) -> None:
    """PEFT's files hold no shares."""
    whole = tuple(getattr(config, "modules_to_save", None) or ())
    for name, module in model.named_modules():
        if name.endswith(whole) and sharded_modules(module):
            raise ValueError(f"modules_to_save names {name}, but must name no sharded experts")
    for name, (module, _) in sharded_modules(model).items():
        if getattr(config, "bias", None) == "all" and "down_proj_bias" in shares_of(module):
            raise ValueError(f"bias is 'all', but must not be, since the biases of {name} are sharded")


def _check_own_experts(model: nn.Module, config: Any) -> None:
    """PEFT takes its own path on `anymoe.nn.Experts`, which needs plain and whole stacks."""
    targets = tuple(f".{target}" for target in getattr(config, "target_parameters", None) or ())
    for name, module in model.named_modules():
        if isinstance(module, Experts) and (is_packed(module) or hasattr(module, SHARDING)):
            for stack in (stack for stack in projections(module) if f".{name}.{stack}".endswith(targets)):
                raise ValueError(f"target_parameters names {name}.{stack}, which needs anymoe.nn.add_adapters instead")


def _check_packed(model: nn.Module, config: Any) -> bool:
    """Whether this is LoRA, having refused what would write to packed weights, copy them or pass over them."""
    linears = any(isinstance(module, PackedLinear) for module in model.modules())
    whole = tuple(getattr(config, "modules_to_save", None) or ())
    for name, module in model.named_modules():
        if name.endswith(whole) and is_packed(module):
            raise ValueError(f"modules_to_save names {name}, but its weights are packed, and so cannot be trained")
    if (kind := config.peft_type.value) != "LORA":
        if getattr(config, "target_parameters", None) or (
            linears and getattr(config, "target_modules", None) == "all-linear"
        ):
            raise ValueError(f"peft_type is {kind}, but must be LORA to adapt packed weights")
        return False
    if linears and config.init_lora_weights not in KEEP_WEIGHTS:
        got = f"init_lora_weights is {config.init_lora_weights!r}"
        raise ValueError(f"{got}, but must be one of {KEEP_WEIGHTS}, which leave packed weights as they are")
    for option in ("layer_replication", *["kasa_config"] * linears):
        if getattr(config, option, None):
            raise ValueError(f"{option} is set, but must be None, since the model is packed")
    return True


def _blank(experts: nn.Module, weight: Tensor | Packed, shape: torch.Size) -> Tensor:
    """One element that stands for a plain stack of this shape, [E,out,in]."""
    like = experts.get_buffer(STAND_IN) if isinstance(weight, Packed) else weight
    blank = torch.zeros((), dtype=like.dtype, device=like.device).expand(shape)
    return blank.mT if transposed(experts) else blank


@functools.lru_cache(1)
def _decoded(layer: PackedLinear) -> Tensor:
    """PEFT reads a layer's weight some twenty times in a row."""
    return layer.packed.unpack(layer.stand_in.dtype)[0]


class _AsLinear(PackedLinear, nn.Linear):  # type: ignore[misc]
    weight = property(_decoded)


@contextlib.contextmanager
def _as_decoded(model: nn.Module) -> Iterator[None]:
    dtype = getattr(model, "dtype", torch.get_default_dtype())
    with contextlib.ExitStack() as undo:
        undo.callback(_decoded.cache_clear)
        for module in list(model.modules()):
            if type(module) is PackedLinear:
                module.__class__ = _AsLinear
                undo.callback(setattr, module, "__class__", PackedLinear)
            elif on_interface(module) or isinstance(module, SparseLlama4Experts):
                for name in reversed(projections(module)):  # so that they return in order
                    if isinstance(packed := getattr(module, name), Packed):
                        if not hasattr(module, STAND_IN):
                            empty = torch.empty(0, dtype=dtype, device=packed.device)
                            module.register_buffer(STAND_IN, empty, persistent=False)
                        put_stack(module, name, _blank(module, packed, packed.shape))
                        undo.callback(setattr, module, name, packed)
                        undo.callback(delattr, module, name)
        yield
