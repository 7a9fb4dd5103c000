"""`save_pretrained` for a model whose experts are sharded or packed: all of it, and wholly or not at all."""

import inspect
import itertools
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.utils.hub import convert_file_size_to_int

from anymoe.formats import Packed
from anymoe.models.export.gather import packed_modules, units
from anymoe.models.export.layout import UNCONVERTED
from anymoe.models.export.packed import PackedLayout
from anymoe.models.export.schemes import State
from anymoe.models.export.shards import write_shards
from anymoe.models.overriding import replaced
from anymoe.models.private import CONVERSIONS, HAS_PEFT, revert_weight_conversion
from anymoe.models.quantizer import Quantizer
from anymoe.parallel.accelerator import meet_for
from anymoe.parallel.agreement import gather
from anymoe.parallel.sharded import sharded_modules, shares_of
from anymoe.parallel.staging import staged
from anymoe.parallel.state import gather_whole, without_shares
from anymoe.private import wraps

_FILE_BYTES = 2**30  # smaller stacks share a file


def follow_saving() -> None:
    @wraps("transformers:PreTrainedModel.save_pretrained")
    def save_pretrained(original: Callable[..., None], self: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        packed, quantizer = packed_modules(self), getattr(self, "hf_quantizer", None)
        if not packed and isinstance(quantizer, Quantizer):  # merging has decoded all
            quantizer.leave(self)
        if not (packed or sharded_modules(self)) or getattr(self, HAS_PEFT, False):
            return original(self, *args, **kwargs)
        kwargs |= zip(list(inspect.signature(original).parameters)[1:], args, strict=False)
        return _save_whole(original, self, **kwargs)


def check_savable(model: PreTrainedModel) -> None:
    """For Trainer, which resumes through `load_state_dict`."""
    packed = packed_modules(model)
    if any(name in packed and sharding.split != "experts" for name, (_, sharding) in sharded_modules(model).items()):
        raise ValueError(
            "the model has packed weights under split='intermediate', which Trainer could not resume: "
            "use split='experts', or train PEFT's adapters"
        )


def _save_whole(
    save_pretrained: Callable[..., None],
    model: PreTrainedModel,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: State | None = None,
    **options: Any,
) -> None:
    """All ranks call it, with the arguments of transformers' `save_pretrained`, which writes all but the experts."""
    for name in ("push_to_hub", "distributed_checkpoint"):
        if options.get(name):
            raise ValueError(f"{name} is set, but sharded or packed weights are saved only whole, in a folder")
    meet_for(model, "save_pretrained")
    state = _without_packed(model, state_dict)
    prefixes = tuple(f"{name}." for name in sharded_modules(model))
    stacks = {key: value for key, value in state.items() if key.startswith(prefixes)}
    spread = _everyones(model, [key for key, value in state.items() if isinstance(value, DTensor)])
    if any(keys != spread[0] for keys in spread):
        raise ValueError("state_dict holds different DTensors on different ranks, but must hold the same")

    writes, wanted = model.should_save_on_this_rank(is_main_process), options.get("save_original_format", True)
    rest = gather_whole({key: value for key, value in state.items() if key not in stacks}, writes)
    wholes = (gather_whole({key: stack}, writes) for key, stack in stacks.items())
    is_packed, packed = bool(packed_modules(model)), units(model)
    # Other tools know packed weights only by the family's names, whichever they were read under. With a quantizer,
    # transformers would ignore `state_dict`.
    with replaced(model, **{CONVERSIONS: None, "hf_quantizer": None} if is_packed else {}):
        original = all(_everyones(model, wanted and (not writes or _converts_apart(model, rest, stacks))))
        layout = PackedLayout(model, original) if is_packed else None
        original, failure = original and not (layout and layout.obstacle), None
        if writes:
            try:
                with staged(Path(save_directory), options.get("variant")) as stage:
                    save_pretrained(model, stage, state_dict=rest, **options | {"save_original_format": original})
                    limit = min(convert_file_size_to_int(options.get("max_shard_size", _FILE_BYTES)), _FILE_BYTES)
                    write_shards(stage, (revert_weight_conversion(model, w) if original else w for w in wholes), limit)
                    if layout:
                        write_shards(stage, layout.states(packed), limit)
                        _declare(stage / "config.json", layout.quantization_config(_blanks(state)))
            except Exception as error:
                failure = error
    try:
        for _ in itertools.chain(wholes, packed):  # also after a failure, since the others are gathering
            pass
        reports = _everyones(model, None if failure is None else f"{type(failure).__name__}: {failure}")
    except Exception as error:
        raise OSError(f"a rank was lost while {save_directory} was being saved: {failure or error}") from error
    if report := next(filter(None, reports), None):
        raise OSError(f"{save_directory} was not saved, and keeps what it held: {report}") from failure
    if writes and wanted and layout and layout.obstacle:
        message = "only anymoe.load opens %s, since %s. `anymoe export` converts it for other tools"
        logging.getLogger("anymoe").warning(message, save_directory, layout.obstacle)


def _without_packed(model: PreTrainedModel, given: State | None) -> State:
    """The state but for what `units` gives, which is frozen and so comes from the model."""
    if not (packed := packed_modules(model)):
        return model.state_dict() if given is None else given
    sharded = {name: module for name, (module, _) in sharded_modules(model).items()}
    with without_shares(model):
        state = model.state_dict() if given is None else dict(given)
    for name, module in sharded.items():
        if name in packed:
            for key in shares_of(module):
                state.pop(f"{name}.{key}", None)
        elif given is None:
            state |= module.state_dict(prefix=f"{name}.")
    held = {name for name, module in model.named_modules() if isinstance(module, Packed)}
    return {key: value for key, value in state.items() if key.rpartition(".")[0] not in held}


def _declare(path: Path, quantization: Any) -> None:
    config = json.loads(path.read_text("utf-8")) | {"quantization_config": quantization}
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", "utf-8")


def _everyones(model: PreTrainedModel, value: Any) -> list[Any]:
    """From all ranks that hold some of the experts, those along FSDP2's dimensions too."""
    values = [value]
    shardings: list[Any] = list(sharded_modules(model).values())
    meshes = [getattr(module.down_proj, "device_mesh", sharding.mesh) for module, sharding in shardings]
    if meshes and packed_modules(model):  # FSDP2 leaves packed experts alone, so they do not know its mesh
        meshes += [weight.device_mesh for weight in model.parameters() if isinstance(weight, DTensor)]
    for mesh in dict.fromkeys(meshes):
        for group in mesh.get_all_groups():
            parts = gather(group, torch.empty(0, device=mesh.device_type).device, values)
            values = [value for part in parts for value in part]
    return values


def _blanks(state: State) -> State:
    return {key: torch.empty(value.shape, device="meta") for key, value in state.items()}


def _converts_apart(model: PreTrainedModel, rest: State, stacks: State) -> bool:
    """Whether each stack alone can be put in the family's own layout. If not, transformers' layout is as good."""

    def shapes(state: State) -> dict[str, torch.Size]:
        return {key: value.shape for key, value in revert_weight_conversion(model, _blanks(state)).items()}

    try:
        apart = [shapes(rest), *(shapes({key: stack}) for key, stack in stacks.items())]
    except UNCONVERTED:
        return False
    return sorted(item for part in apart for item in part.items()) == sorted(shapes(rest | stacks).items())
