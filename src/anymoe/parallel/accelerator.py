"""Has accelerate prepare, save and load sharded models. It has no hooks for that, so some of its functions are wrapped.

For any other model they do what they did.
"""

import functools
import shutil
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from anymoe.parallel.optimizers import loading_shares, saving_shares
from anymoe.parallel.sharded import sharded_modules, shares_of
from anymoe.parallel.staging import STAGE, staged
from anymoe.parallel.state import gather_whole
from anymoe.parallel.wrappers import MESHES
from anymoe.private import wraps

# Called by each `shard_experts`. `anymoe.models` adds what does the same for transformers.
FOLLOWERS: list[Callable[[], None]] = []
_prepared: weakref.WeakSet[Any] = weakref.WeakSet()  # the accelerators that hold a sharded model
_saving: set[Any] = set()  # those of them that are in `save_state`


def meet_for(model: Any, call: str) -> None:
    """Raises pending faults, and returns once all ranks have come with the same weights and tokens."""
    for watch in dict.fromkeys(sharding.watch for _, sharding in sharded_modules(model).values()):
        if watch is not None:
            watch.meet(call)
            watch.check()
            watch.compare_weights(wait=True, stepped=True)
            if watch.same_tokens:
                watch.compare_tokens(wait=True)


@functools.cache
def follow_accelerate() -> None:
    from accelerate import PartialState

    from anymoe.private.accelerate import HAS_DTENSOR, LOAD_MODEL, LOAD_STATE, SAVE_STATE

    @wraps(HAS_DTENSOR)
    def has_other_dtensors(original: Callable[..., bool], model: Any) -> bool:
        """On GPUs, accelerate keeps a model with DTensors from DDP."""
        shares = {id(share) for module, _ in sharded_modules(model).values() for share in shares_of(module).values()}
        if not shares:
            return original(model)
        return any(isinstance(weight, DTensor) and id(weight) not in shares for weight in model.parameters())

    def prepare(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(sharded_modules, [*args, *kwargs.values()])):
            _check_accelerator(self)
            _prepared.add(self)
        return original(self, *args, **kwargs)

    for method in ("prepare", "prepare_model"):  # `prepare(shard_experts(...))` finds the first before it is wrapped
        wraps(f"accelerate:Accelerator.{method}")(prepare)

    @wraps("accelerate:Accelerator.get_state_dict")
    def get_state_dict(original: Callable[..., Any], self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Whole on the main process and empty elsewhere, as under FSDP."""
        if not sharded_modules(model):
            return original(self, model, *args, **kwargs)
        meet_for(model, "accelerate's get_state_dict")
        state = original(self, model, *args, **kwargs)
        return type(state)(gather_whole(state, self.is_main_process))

    @wraps("accelerate:Accelerator.save_model")
    def save_model(
        original: Callable[..., Any], self: Any, model: Any, save_directory: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not (sharded_modules(model) and self.is_main_process):
            return original(self, model, save_directory, *args, **kwargs)
        with staged(Path(save_directory)) as stage:
            return original(self, model, stage, *args, **kwargs)

    @wraps("accelerate:Accelerator.save_state")
    def save_state(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        """accelerate would meet `total_limit` by removing old checkpoints before it writes the new one."""
        if self not in _prepared:
            return original(self, *args, **kwargs)
        project = self.project_configuration
        limit, project.total_limit = project.total_limit, None
        _saving.add(self)
        try:
            folder = original(self, *args, **kwargs)
        finally:
            project.total_limit = limit
            _saving.remove(self)
        if limit is not None and project.automatic_checkpoint_naming and self.is_main_process:
            others = [path for path in folder.parent.glob("checkpoint_[0-9]*") if path != folder]
            for path in sorted(others, key=lambda path: (len(path.name), path.name), reverse=True)[max(limit - 1, 0) :]:
                shutil.rmtree(path)
        return folder

    @wraps(SAVE_STATE)
    def save(original: Callable[..., Any], folder: str, states: Any, optimizers: Any, *args: Any, **kwargs: Any) -> Any:
        if not _saving and not any(holds_shares(optimizer) for optimizer in optimizers):
            return original(folder, states, optimizers, *args, **kwargs)
        ranks, stage = PartialState(), Path(folder, STAGE)
        stage.mkdir(exist_ok=True)
        with saving_shares([unwrapped(optimizer) for optimizer in optimizers], folder, ranks.device):
            original(stage, states, optimizers, *args, **kwargs)
            ranks.wait_for_everyone()
            if ranks.is_main_process:
                for path in list(stage.iterdir()):
                    path.replace(Path(folder, path.name))
                stage.rmdir()
        ranks.wait_for_everyone()
        return Path(folder)

    @wraps(LOAD_MODEL)
    def load_model(original: Callable[..., Any], model: Any, file: Any, strict: bool = True, **kwargs: Any) -> Any:
        """safetensors' would read all experts onto each rank's device, and fails on DTensors."""
        if not sharded_modules(model):
            return original(model, file, strict, **kwargs)
        state, tensors = load_file(file), dict(model.named_parameters(remove_duplicate=False))
        saved = {id(tensors[key]): value for key, value in state.items() if key in tensors}  # a tied one only once
        state |= {key: saved[id(tensor)] for key, tensor in tensors.items() if id(tensor) in saved}
        return model.load_state_dict(state, strict)

    @wraps(LOAD_STATE)
    def load(original: Callable[..., Any], folder: str, models: Any, optimizers: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(map(sharded_modules, models)):
            return original(folder, models, optimizers, *args, **kwargs)
        with loading_shares([unwrapped(optimizer) for optimizer in optimizers], folder):
            return original(folder, models, optimizers, *args, **kwargs)


def unwrapped(optimizer: Any) -> Any:
    """accelerate's wrapper of an optimizer takes no hooks."""
    return unwrapped(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def holds_shares(optimizer: Any) -> bool:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    return any(isinstance(weight, DTensor) and weight.device_mesh in MESHES.values() for weight in weights)


def _check_accelerator(accelerator: Any) -> None:
    if (kind := accelerator.distributed_type.value) in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        raise ValueError(
            f"accelerate is set up for {kind}, but takes sharded experts only under its default, DDP: leave the "
            "plugin out, or call fully_shard without accelerate"
        )
    if accelerator.project_configuration.save_on_each_node:
        raise ValueError("save_on_each_node is set, but sharded experts must be saved to a folder that all ranks share")
    if "transformers.trainer" in sys.modules and not FOLLOWERS:
        raise ValueError("Trainer could not save this model's sharded experts: import anymoe.models before training")
    for follow in FOLLOWERS:
        follow()
