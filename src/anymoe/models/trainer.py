"""Has transformers initialise, save and resume sharded models. It has no hooks for that, so some methods are wrapped.

Trainer saves on one rank, and loads that rank's optimizer on all. For any other model the methods do what they did.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import GenerationMixin, PreTrainedModel

from anymoe.models import private
from anymoe.models.checkpoint.save import check_savable
from anymoe.models.overriding import with_defaults
from anymoe.models.trainer_saves import follow_saves
from anymoe.nn.experts import own_draws
from anymoe.nn.stacks import SHARDING
from anymoe.parallel.accelerator import holds_shares, meet_for, unwrapped
from anymoe.parallel.optimizers import loading_shares, saving_shares
from anymoe.parallel.sharded import own_tokens, sharded_modules
from anymoe.parallel.state import gather_whole, without_shares
from anymoe.private import checked_name, wraps

Method = Callable[..., Any]


@functools.cache
def follow_transformers() -> None:
    _follow_initializing()
    _follow_trainer()
    follow_saves()


def _saves_itself(model: Any) -> bool:
    """Whether `save_pretrained` writes all weights, and not only those of PEFT's adapters."""
    return isinstance(model, PreTrainedModel) and not getattr(model, private.HAS_PEFT, False)


def _saved(model: Any) -> dict[str, Any]:
    """The state that Trainer needs of any other model."""
    with without_shares(model) if hasattr(model, "peft_config") else contextlib.nullcontext():
        return model.state_dict()


def _follow_initializing() -> None:
    @wraps(private.INITIALIZE_WEIGHTS)
    def initialize(original: Method, self: PreTrainedModel, module: Any, *args: Any, **kwargs: Any) -> Any:
        with own_draws(module.down_proj) if hasattr(module, SHARDING) else contextlib.nullcontext():
            return original(self, module, *args, **kwargs)


def _follow_trainer() -> None:
    def when_sharded(path: str) -> Callable[[Method], None]:
        def choose(function: Method, original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
            method = functools.partial(function, original) if sharded_modules(self.model) else original
            return method(self, *args, **kwargs)

        return lambda function: wraps(path)(functools.partial(choose, function))

    @when_sharded("transformers:Trainer.train")
    def train(original: Method, self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """The latest checkpoint may be one that a lost rank cut short. Its state is the last thing that is written."""
        if resume_from_checkpoint is True:
            states = Path(self.args.output_dir).glob("checkpoint-*/trainer_state.json")
            found = {
                int(step): path.parent for path in states if (step := path.parent.name.partition("-")[2]).isdigit()
            }
            resume_from_checkpoint = str(found[max(found)]) if found else True
        with _own_batches(self.model):
            return original(self, resume_from_checkpoint, *args, **kwargs)

    @when_sharded("transformers:Trainer.evaluation_loop")
    def evaluate(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
        with _own_batches(self.model):
            return original(self, *args, **kwargs)

    @when_sharded("transformers:Trainer.create_optimizer")
    def create_optimizer(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
        """Every training comes here before its first step, and after `model_init`."""
        from transformers.optimization import Adafactor  # which imports PEFT, if it is installed

        if not _saves_itself(self.model):
            _saved(self.model)  # which refuses what it cannot hold
        elif self.args.save_strategy != "no":
            check_savable(self.model)
        if self.args.save_on_each_node:
            raise ValueError("save_on_each_node is set, but sharded experts need a folder that all ranks share")
        optimizer = original(self, *args, **kwargs)
        if isinstance(unwrapped(optimizer), Adafactor) and holds_shares(optimizer):
            raise ValueError("transformers' Adafactor cannot step sharded experts: use optim='adamw_torch'")
        return optimizer

    @when_sharded("transformers:Trainer.save_model")
    def save_model(original: Method, self: Any, output_dir: str | None = None, _internal_call: bool = False) -> None:
        model, writes = self.model, self.args.should_save
        if _saves_itself(model):  # Trainer resumes only from weights under the model's own names
            given = with_defaults(model, "save_pretrained", save_original_format=not _internal_call)
        else:
            meet_for(model, "save_model")
            given = with_defaults(
                self, checked_name(private.TRAINER_SAVE), state_dict=gather_whole(_saved(model), writes)
            )
        with given:
            if _saves_itself(model) and not writes:
                model.save_pretrained(output_dir or self.args.output_dir, is_main_process=False)
            original(self, output_dir, _internal_call)

    @when_sharded(private.TRAINER_SAVE_OPTIMIZER)
    def save_optimizer(original: Method, self: Any, output_dir: str) -> None:
        with saving_shares([unwrapped(self.optimizer)], output_dir, self.args.device):
            original(self, output_dir)

    @when_sharded(private.TRAINER_LOAD_OPTIMIZER)
    def load_optimizer(original: Method, self: Any, checkpoint: str | None) -> None:
        with loading_shares([unwrapped(self.optimizer)], checkpoint or ""):
            original(self, checkpoint)

    @when_sharded(private.TRAINER_AFTER_LOAD)
    def check_loaded(original: Method, self: Any, result: Any) -> None:
        prefixes = tuple(f"{name}." for name in sharded_modules(self.model))
        if _saves_itself(self.model) and (missing := [key for key in result.missing_keys if key.startswith(prefixes)]):
            raise ValueError(
                f"the checkpoint lacks {missing[0]} under that name, so Trainer cannot resume from it: open it with "
                "anymoe.load(folder, mesh=mesh), and train without resume_from_checkpoint"
            )
        original(self, result)


@contextlib.contextmanager
def _own_batches(model: Any) -> Iterator[None]:
    """Trainer gives each rank its own batch. A rank whose answers have ended still holds experts that others need."""
    with own_tokens(model), contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, GenerationMixin) and sharded_modules(module):
                stack.enter_context(with_defaults(module, "generate", synced_gpus=True))
        yield
