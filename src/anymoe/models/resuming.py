"""Keeps Trainer from losing what it trains on a model whose experts are whole. `trainer.py` serves sharded ones."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from anymoe.models import private
from anymoe.models.checkpoint.load import load
from anymoe.models.lora.folder import WEIGHTS
from anymoe.models.lora.inject import is_packed
from anymoe.nn.adapters import MIXED, USE_PEFT, Adapter
from anymoe.nn.stacks import SHARDING, layout_of
from anymoe.private import checked_name, wraps

Method = Callable[..., Any]


def _whole_experts(model: Any) -> tuple[str, ...]:
    """How their keys begin."""
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    return tuple(f"{name}." for name, module in modules if layout_of(module) and not hasattr(module, SHARDING))


@functools.cache
def guard_trainer() -> None:
    @wraps("transformers:Trainer.train")
    def train(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
        if _whole_experts(self.model):
            _check_trainer(self)
        return original(self, *args, **kwargs)

    @wraps(private.TRAINER_RESUME)
    def resume(original: Method, self: Any, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        with _restoring(self, folder := resume_from_checkpoint):
            original(self, folder, *args, **kwargs)
        # Where other adapters have subfolders, as DPO's reference has, Trainer reads only those.
        model, path = self.model, Path(folder)
        beside = (path / WEIGHTS).is_file() and any(path.glob(f"*/{WEIGHTS}"))
        if beside and _whole_experts(model) and "default" in getattr(model, "peft_config", ()):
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
    elif hasattr(model, "save_pretrained") and is_packed(model):
        if trainer.args.save_strategy != "no":
            raise ValueError(f'Trainer cannot save a packed model: {USE_PEFT}, or set save_strategy="no"')
        if (reference := getattr(trainer, "ref_model", None)) is not None and not _whole_experts(reference):
            raise ValueError(f"the model is packed, but anymoe.load did not open its reference model: {USE_PEFT}")


@contextlib.contextmanager
def _restoring(trainer: Any, folder: str) -> Iterator[None]:
    """Trainer saves experts under the names of the original checkpoint, but looks for them under the model's."""
    model, name = trainer.model, checked_name(private.TRAINER_AFTER_LOAD)
    experts, report = _whole_experts(model), getattr(trainer, name)

    def restore(result: Any) -> None:
        if any(key.startswith(experts) for key in result.missing_keys):
            model.load_state_dict(load(folder, dtype=model.dtype).state_dict())
        else:
            report(result)

    setattr(trainer, name, restore)
    try:
        yield
    finally:
        delattr(trainer, name)
