"""Keeps Trainer from losing what it trains. `trainer.py` has what only sharded experts need."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from anymoe.models import private
from anymoe.models.checkpoint.load import load
from anymoe.models.lora.folder import WEIGHTS
from anymoe.models.lora.inject import is_packed
from anymoe.models.overriding import replaced
from anymoe.nn.adapters import MIXED, USE_PEFT, Adapter, has_adapters
from anymoe.nn.stacks import SHARDING, layout_of
from anymoe.private import checked_name, wraps

Method = Callable[..., Any]


def _on_anymoe(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(map(layout_of, model.modules()))


def _whole_experts(model: Any) -> tuple[str, ...]:
    """How their keys begin."""
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    return tuple(f"{name}." for name, module in modules if layout_of(module) and not hasattr(module, SHARDING))


@functools.cache
def guard_trainer() -> None:
    @wraps("transformers:Trainer.train")
    def train(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
        if _on_anymoe(self.model):
            _check_trainer(self)
        return original(self, *args, **kwargs)

    @wraps(private.TRAINER_RESUME)
    def resume(original: Method, self: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        with _restoring(self, folder := resume_from_checkpoint):
            original(self, folder, *args, **kwargs)
        # Where other adapters have subfolders, as DPO's reference has, Trainer reads only those.
        model, path = self.model, Path(folder)
        beside = (path / WEIGHTS).is_file() and any(path.glob(f"*/{WEIGHTS}"))
        if beside and _on_anymoe(model) and "default" in getattr(model, "peft_config", ()):
            model.load_adapter(str(folder), "default", is_trainable="default" in model.active_adapters)

    @wraps(private.TRAINER_LOAD_BEST)
    def load_best(original: Method, self: Any) -> None:
        with _restoring(self, self.state.best_model_checkpoint):
            original(self)


def _check_trainer(trainer: Any) -> None:
    model = trainer.model
    if hasattr(model, "peft_config"):
        adapters = (module for module in model.modules() if isinstance(module, Adapter))
        if any(weight.requires_grad for adapter in adapters for weight in adapter.parameters()):
            raise ValueError(MIXED)
    elif hasattr(model, "save_pretrained") and is_packed(model) and (_whole_experts(model) or has_adapters(model)):
        reference = getattr(trainer, "ref_model", None)
        if reference is not None and not _whole_experts(reference):
            raise ValueError(f"the model is packed, but anymoe.load did not open its reference model: {USE_PEFT}")


def _restoring(trainer: Any, folder: str) -> contextlib.AbstractContextManager[None]:
    """Trainer saves experts under the names of the original checkpoint, but looks for them under the model's."""
    model, name = trainer.model, checked_name(private.TRAINER_AFTER_LOAD)
    experts, report = _whole_experts(model), getattr(trainer, name)

    def restore(result: Any) -> None:
        if any(key.startswith(experts) for key in result.missing_keys):
            model.load_state_dict(load(folder, dtype=model.dtype).state_dict())
        else:
            report(result)

    return replaced(trainer, **{name: restore})
