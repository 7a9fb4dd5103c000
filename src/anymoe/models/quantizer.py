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
from anymoe.models import private
from anymoe.models.checkpoint.assemble import Projection
from anymoe.models.checkpoint.files import list_weights
from anymoe.models.checkpoint.manifest import HIDDEN, Plan
from anymoe.models.checkpoint.schemes import SCHEMES, UNUSED_KEYS
from anymoe.models.interface import NAME, on_anymoe, on_interface
from anymoe.nn.linear import PackedLinear
from anymoe.ops.arguments import FLOATS

_SEAT = "_anymoe_seat_"  # begins the name of the buffer that stands for a projection in a device map


@dataclass
class PackedConfig(QuantizationConfigMixin):
    quant_method: Any = NAME
    scheme: str | None = None  # the files'
    quantize: str | None = None


class _Rename(private.WeightRenaming):
    """By a table: a large model has more keys than one pattern could list."""

    table: dict[str, str]

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return self.table.get(source_key, source_key), None


class _Decode(private.ConversionOps):
    """Runs last on a weight that transformers has read as codes, and gives it the values instead."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def convert(self, input_dict: dict[str, Any], *_: Any, **context: Any) -> dict[str, Any]:
        like = next(iter(input_dict.values()))
        like = like[0] if isinstance(like, list) else like
        return {name: value.to(like) for name, value in self.plan.decode(context["full_layer_name"]).items()}


@register_quantizer(NAME)
class Quantizer(private.InformedQuantizer):
    """`from_pretrained` loads all else and leaves the projections on the meta device. Then `fill` reads them."""

    quantization_config: PackedConfig
    is_trainable = is_qat_trainable = is_compileable = True  # packed weights are frozen, and gradients pass them
    plan: Plan | None = None

    def is_serializable(self) -> bool:
        advice = "keep the checkpoint you loaded, and save adapters with anymoe.nn.save_adapters"
        logging.get_logger("transformers").warning(f"anymoe cannot save packed weights: {advice}")
        return False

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
        weights = list_weights(paths, SCHEMES.get(config.scheme or ""))
        try:
            self.plan = Plan(model, weights, weight_conversions, config.quantize)
        except ValueError as error:
            raise ValueError(f"{model.name_or_path} {error}") from None
        self.validate_environment(device_map=device_map)

        for projection in self.plan.projections.values():
            module, attribute = projection.module, projection.attribute
            delattr(module, attribute)
            setattr(module, attribute, projection.blank)  # no longer in the state dict, but `_init_weights` finds it
            module.register_buffer(_SEAT + attribute, _seat(projection.empty()), persistent=False)
        ignored = {f"{HIDDEN}$", UNUSED_KEYS} if config.scheme else {f"{HIDDEN}$"}
        setattr(model, private.IGNORED_IF_STORED, {*(getattr(model, private.IGNORED_IF_STORED) or ()), *ignored})
        rename = _Rename(HIDDEN, HIDDEN)
        rename.table = self.plan.renamed
        return [rename, *weight_conversions]

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return getattr(param, _SEAT, param.element_size())

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """accelerate brings an offloaded weight back for its own module's `forward`, and a `Packed` has none."""
        if not (self.plan and isinstance(device_map, dict)):
            return
        offloaded = {"disk"} if set(map(str, device_map.values())) <= {"cpu", "disk"} else {"cpu", "disk"}
        for name in self.plan.projections:
            if (device := str(private.get_device(device_map, name))) in offloaded:
                raise ValueError(
                    f"device_map puts {name} on {device!r}, but packed models cannot be offloaded: "
                    'give it more memory or more GPUs, or pass device_map="cpu"'
                )

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return bool(self.plan and param_name in self.plan.decoded)

    def get_quantize_ops(self) -> _Decode:
        assert self.plan
        return _Decode(self.plan)

    def mismatched(self, model: nn.Module) -> list[tuple[str, torch.Size, torch.Size]]:
        """transformers does not compare shapes when there is a quantizer."""
        assert self.plan
        state = model.state_dict()
        return [(key, state[key].shape, shape) for key, shape in self.plan.shapes.items() if state[key].shape != shape]

    def fill(self, model: nn.Module, shard: Callable[[Callable[..., Any]], Any] | None) -> None:
        """Read the projections. `shard` is given a reader, and takes over the experts."""
        assert self.plan
        projections, self.plan = self.plan.projections.values(), None  # the model keeps us, and need not keep files
        seats = {(p.module, p.attribute): (p, p.module.get_buffer(_SEAT + p.attribute)) for p in projections}
        for module, attribute in seats:
            delattr(module, _SEAT + attribute)
        progress = logging.tqdm(total=len(seats), desc="Loading experts")

        def read(module: nn.Module, attribute: str, experts: slice = slice(None)) -> Tensor | Packed:
            projection, seat = seats[module, attribute]
            weight = projection.read(experts, seat.device)
            progress.update()
            return weight

        with progress:
            for projection in projections:
                later = shard and projection.blank.ndim == 3
                _put(model, projection, projection.empty() if later else read(projection.module, projection.attribute))
            if shard:
                shard(read)

        for part in model.modules():
            if isinstance(part, PreTrainedModel):  # each has a `save_pretrained`, which must refuse packed weights
                part.hf_quantizer = self  # type: ignore[assignment]
                if not any(projection.format for projection in projections):
                    self.remove_quantization_config(part)
                    vars(part.config).pop(private.IS_QUANTIZED, None)


def _seat(weight: Tensor | Packed) -> Tensor:
    """One element that `param_element_size` counts as all of the weight's bytes, and that lands on its device."""
    seat = torch.empty(1, device="meta")
    setattr(seat, _SEAT, sum(part.nbytes for part in (weight.buffers() if isinstance(weight, Packed) else [weight])))
    return seat


def _check_implementation(module: Any, _: Any) -> None:
    if not on_anymoe(module):
        raise ValueError(f"{type(module).__name__} is packed, which only anymoe runs; call anymoe.patch again")


def _put(model: nn.Module, projection: Projection, weight: Tensor | Packed) -> None:
    module: Any = projection.module
    if not isinstance(weight, Packed):
        setattr(module, projection.attribute, nn.Parameter(weight))
    elif not isinstance(module, nn.Linear):
        setattr(module, projection.attribute, weight.train(module.training))
        if projection.attribute == "down_proj" and on_interface(module):
            module.register_forward_pre_hook(_check_implementation)
    else:
        layer = PackedLinear(weight, module.bias, projection.blank.dtype).train(module.training)
        if hook := getattr(module, private.HOOK, None):  # which moves its inputs, under a device map
            add_hook_to_module(layer, hook)
        model.set_submodule(projection.name.rpartition(".")[0], layer)
