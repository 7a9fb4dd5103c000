"""Has accelerate prepare, save and load sharded models. It has no hooks for that, so some of its functions are wrapped.

For any other model they do what they did.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from anymoe.parallel import journal
from anymoe.parallel.agreement import meet
from anymoe.parallel.optimizers import loading_shares, saving_shares
from anymoe.parallel.sharded import sharded_modules, shares_of
from anymoe.parallel.staging import staged
from anymoe.parallel.state import gather_whole
from anymoe.parallel.switching import STAGE
from anymoe.parallel.transport.headers import DEFAULT_TIMEOUT
from anymoe.parallel.watch import WATCHES
from anymoe.parallel.wrappers import MESHES
from anymoe.private import wraps

# Called by each `shard_experts`. `anymoe.models` adds what does the same for transformers.
FOLLOWERS: list[Callable[[], None]] = []
_prepared: weakref.WeakSet[Any] = weakref.WeakSet()  # the accelerators that hold a sharded model


def meet_for(model: Any, call: str) -> None:
    """Raises pending faults, and returns once all ranks have come with the same weights and tokens."""
    for watch in dict.fromkeys(sharding.watch for _, sharding in sharded_modules(model).values()):
        if watch is not None:
            watch.meet(call)
            watch.check()
            watch.compare_weights(wait=True, stepped=True)
            if watch.same_tokens and not watch.link.peer:
                watch.compare_tokens(wait=True)


def meet_everyone(call: str) -> None:
    """A barrier for the whole job, in which a rank that has come alone gets an error."""
    timeout = max((watch.timeout for watch in WATCHES.values()), default=DEFAULT_TIMEOUT)
    meet(dist.group.WORLD, timeout, call)  # type: ignore[arg-type]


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
        given = [*args, *kwargs.values()]
        if any(holds_shares(one) if isinstance(one, Optimizer) else sharded_modules(one) for one in given):
            _check_accelerator(self)
            _prepared.add(self)
        return original(self, *args, **kwargs)

    # `prepare(shard_experts(...))` finds the first before it is wrapped.
    for method in ("prepare", "prepare_model", "prepare_optimizer"):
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
    def save_state(original: Callable[..., Any], self: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self not in _prepared:
            return original(self, output_dir, *args, **kwargs)
        return _save_state(self, lambda stage: original(self, str(stage), *args, **kwargs), output_dir)

    @wraps("accelerate:Accelerator.load_state")
    def load_state(original: Callable[..., Any], self: Any, input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self in _prepared and input_dir is not None:
            input_dir = str(journal.readable(Path(input_dir).expanduser()))
        elif self in _prepared and self.project_configuration.automatic_checkpoint_naming:  # it would trip on a stage
            input_dir = next(map(str, reversed(_numbered(Path(self.project_dir, "checkpoints")))), None)
        return original(self, input_dir, *args, **kwargs)

    @wraps(SAVE_STATE)
    def save(original: Callable[..., Any], folder: str, states: Any, optimizers: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(holds_shares(optimizer) for optimizer in optimizers):
            return original(folder, states, optimizers, *args, **kwargs)
        with saving_shares([unwrapped(optimizer) for optimizer in optimizers], folder, PartialState().device):
            return original(folder, states, optimizers, *args, **kwargs)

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


def _save_state(accelerator: Any, write: Callable[[Path], Any], given: Any) -> Path:
    """All of it goes to a stage first, the files of the user's hooks and registered objects too.

    Where accelerate numbers its checkpoints, it would meet `total_limit` by removing old ones before it writes.
    """
    project, main = accelerator.project_configuration, accelerator.is_main_process
    numbered = project.automatic_checkpoint_naming
    target = Path(project.project_dir, "checkpoints", f"checkpoint_{project.iteration}") if numbered else Path(given)
    folder = target.parent if numbered else target
    if numbered and target.exists():
        raise ValueError(f"{target} already exists: set project_configuration.iteration to the next free number")
    if main:
        journal.begin(folder)
    meet_everyone("accelerate's save_state")
    project.automatic_checkpoint_naming = False
    try:
        write(folder / STAGE)
    finally:
        project.automatic_checkpoint_naming = numbered
    accelerator.wait_for_everyone()
    if main and numbered:
        journal.commit(folder, target)
        others = [path for path in reversed(_numbered(folder)) if path != target]
        for path in () if project.total_limit is None else others[max(project.total_limit - 1, 0) :]:
            journal.discard(path)
    elif main:
        journal.commit(folder)
    accelerator.wait_for_everyone()
    return target


def _numbered(folder: Path) -> list[Path]:
    """accelerate's checkpoints, the oldest first."""
    return sorted(folder.glob("checkpoint_[0-9]*"), key=lambda path: (len(path.name), path.name))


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
