"""Has Trainer write a sharded model's checkpoint wholly or not at all, also where one of that step is there already.

A checkpoint counts once it has its state file, which comes last and by a rename. Until then an old one waits under a
hidden name, from which a run that resumes brings it back.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anymoe.models import private
from anymoe.models.overriding import replaced
from anymoe.parallel.accelerator import meet_everyone
from anymoe.parallel.journal import discard
from anymoe.parallel.sharded import sharded_modules
from anymoe.parallel.staging import sync
from anymoe.private import checked_name, wraps

Method = Callable[..., Any]
_STATE = "trainer_state.json"
_SAVED = ("model", "pytorch_model", "adapter_model", "expert_state-", "optimizer", "scheduler", "scaler", "rng_state")


def follow_saves() -> None:
    @wraps(private.TRAINER_SAVE_CHECKPOINT)
    def save_checkpoint(original: Method, self: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        if not sharded_modules(self.model):
            original(self, model, trial, *args, **kwargs)
            return
        run = getattr(self, checked_name(private.TRAINER_FOLDER))(trial=trial)
        folder, state, writes = Path(run, f"checkpoint-{self.state.global_step}"), self.state, self.args.should_save

        def write_state(_: str) -> None:
            self.accelerator.wait_for_everyone()
            type(state).save_to_json(state, str(draft := folder / f".{_STATE}"))
            sync(folder)
            draft.replace(folder / _STATE)
            _drop_old(folder)

        if writes and (folder / _STATE).exists():
            _drop_old(folder)
            folder.rename(_hidden(folder))
        meet_everyone("Trainer's checkpoint")
        with replaced(state, save_to_json=write_state):
            original(self, model, trial, *args, **kwargs)
        if not writes:
            self.accelerator.wait_for_everyone()

    @wraps("transformers:Trainer.train")
    def train(original: Method, self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint and sharded_modules(self.model):
            run = Path(self.args.output_dir) if resume_from_checkpoint is True else Path(resume_from_checkpoint).parent
            for old in list(run.glob(f".checkpoint-*/{_STATE}")) if self.args.should_save else ():
                if not (folder := run / old.parent.name[1:]).joinpath(_STATE).exists():
                    shutil.rmtree(folder, ignore_errors=True)
                    old.parent.rename(folder)
            meet_everyone("Trainer's train")
        return original(self, resume_from_checkpoint, *args, **kwargs)


def _hidden(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}")


def _drop_old(folder: Path) -> None:
    """The checkpoint that this one has replaced. What others had put in it stays."""
    if (old := _hidden(folder)).exists():
        for path in list(old.iterdir()):
            if not path.name.startswith(_SAVED) and not (folder / path.name).exists():
                path.rename(folder / path.name)
        discard(old)
