"""Runs transformers models on anymoe. Importing this registers the experts implementation "anymoe"."""

from anymoe.models.checkpoint.load import load
from anymoe.models.patch import patch
from anymoe.models.trainer import follow_transformers
from anymoe.parallel.accelerator import FOLLOWERS

__all__ = ["load", "patch"]

FOLLOWERS.append(follow_transformers)
