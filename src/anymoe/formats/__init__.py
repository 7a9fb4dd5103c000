"""Weights packed in FP4, INT4 or FP8."""

from anymoe.formats.packed import Packed
from anymoe.formats.packing import pack

__all__ = ["Packed", "pack"]
