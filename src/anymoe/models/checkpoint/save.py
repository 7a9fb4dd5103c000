"""`save_pretrained` for a model whose experts are sharded: all of it, and wholly or not at all."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.utils.hub import convert_file_size_to_int

from anymoe.formats import Packed
from anymoe.models.private import revert_weight_conversion
from anymoe.parallel.accelerator import meet_for
from anymoe.parallel.agreement import gather
from anymoe.parallel.sharded import sharded_modules
from anymoe.parallel.staging import staged
from anymoe.parallel.state import gather_whole

_FILE_BYTES = 2**30  # smaller stacks share a file

State = dict[str, Tensor]


def check_savable(model: PreTrainedModel) -> None:
    if any(isinstance(module, Packed) for module in model.modules()):
        raise ValueError(
            "the model has packed weights, which save_pretrained and so Trainer cannot write: train it under "
            "DistributedDataParallel or accelerate, and save with torch.distributed.checkpoint or save_state"
        )


def save_whole(
    save_pretrained: Callable[..., None],
    model: PreTrainedModel,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: State | None = None,
    **options: Any,
) -> None:
    """All ranks call it, with the arguments of transformers' `save_pretrained`, which writes all but the experts."""
    check_savable(model)
    for name in ("push_to_hub", "distributed_checkpoint"):
        if options.get(name):
            raise ValueError(f"{name} is set, but sharded experts are saved only as whole weights in a folder")
    meet_for(model, "save_pretrained")
    state = model.state_dict() if state_dict is None else state_dict
    prefixes = tuple(f"{name}." for name in sharded_modules(model))
    stacks = {key: value for key, value in state.items() if key.startswith(prefixes)}
    spread = _everyones(model, [key for key, value in state.items() if isinstance(value, DTensor)])
    if any(keys != spread[0] for keys in spread):
        raise ValueError("state_dict holds different DTensors on different ranks, but must hold the same")

    writes = model.should_save_on_this_rank(is_main_process)
    rest = gather_whole({key: value for key, value in state.items() if key not in stacks}, writes)
    wholes = (gather_whole({key: stack}, writes) for key, stack in stacks.items())
    failure = None
    if writes:
        try:
            with staged(Path(save_directory), options.get("variant")) as stage:
                original = options.get("save_original_format", True) and _converts_apart(model, rest, stacks)
                save_pretrained(model, stage, state_dict=rest, **options | {"save_original_format": original})
                limit = min(convert_file_size_to_int(options.get("max_shard_size", _FILE_BYTES)), _FILE_BYTES)
                _write_stacks(stage, (revert_weight_conversion(model, w) if original else w for w in wholes), limit)
        except Exception as error:
            failure = error
    try:
        for _ in wholes:  # also after a failure, since the others are gathering
            pass
        reports = _everyones(model, None if failure is None else f"{type(failure).__name__}: {failure}")
    except Exception as error:
        raise OSError(f"a rank was lost while {save_directory} was being saved: {failure or error}") from error
    if report := next(filter(None, reports), None):
        raise OSError(f"{save_directory} was not saved, and keeps what it held: {report}") from failure


def _everyones(model: PreTrainedModel, value: Any) -> list[Any]:
    """From all ranks that hold some of the experts, those along FSDP2's dimensions too."""
    values = [value]
    downs: list[Any] = [module.down_proj for module, _ in sharded_modules(model).values()]
    for mesh in dict.fromkeys(down.device_mesh for down in downs):
        for group in mesh.get_all_groups():
            parts = gather(group, torch.empty(0, device=mesh.device_type).device, values)
            values = [value for part in parts for value in part]
    return values


def _converts_apart(model: PreTrainedModel, rest: State, stacks: State) -> bool:
    """Whether each stack alone can be put in the family's own layout. If not, transformers' layout is as good."""

    def shapes(state: State) -> dict[str, torch.Size]:
        blank = {key: torch.empty(value.shape, device="meta") for key, value in state.items()}
        return {key: value.shape for key, value in revert_weight_conversion(model, blank).items()}

    try:
        apart = [shapes(rest), *(shapes({key: stack}) for key, stack in stacks.items())]
    except (KeyError, RuntimeError, ValueError):
        return False
    return sorted(item for part in apart for item in part.items()) == sorted(shapes(rest | stacks).items())


def _write_stacks(stage: Path, stacks: Iterator[State], limit: int) -> None:
    held: State = {}
    size = 0

    def flush() -> None:
        save_file(held, stage / f"stacks-{len(os.listdir(stage)):06}.safetensors", {"format": "pt"})
        held.clear()

    for stack in stacks:
        for key in list(stack):
            tensor = stack.pop(key).cpu()
            if held and size + tensor.nbytes > limit:
                flush()
            size = tensor.nbytes + size * bool(held)
            held[key] = tensor.clone(memory_format=torch.contiguous_format)  # safetensors refuses views
    if held:
        flush()
