"""Runs transformers models on anymoe. Importing this registers the experts implementation "anymoe"."""

from anymoe.models.loading import load
from anymoe.models.patching import patch

__all__ = ["load", "patch"]
