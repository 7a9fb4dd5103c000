"""Runs transformers models on anymoe. Importing this registers the experts implementation "anymoe"."""

from anymoe.models.checkpoint.load import load
from anymoe.models.patch import patch

__all__ = ["load", "patch"]
