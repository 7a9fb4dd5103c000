"""Runs transformers models on anymoe. Importing this registers the experts implementation "anymoe"."""

from anymoe.models.checkpoint.load import load
from anymoe.models.checkpoint.save import follow_saving
from anymoe.models.importing import when_imported
from anymoe.models.lora import follow_peft
from anymoe.models.patch import patch
from anymoe.models.resuming import guard_trainer
from anymoe.models.trainer import follow_transformers
from anymoe.parallel.accelerator import FOLLOWERS

__all__ = ["load", "patch"]

follow_saving()
FOLLOWERS.append(follow_transformers)
when_imported("peft", follow_peft)
when_imported("transformers.trainer", guard_trainer)
