"""Chooses between the Triton kernels and plain PyTorch, by where the tensors are."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from types import ModuleType

import torch

from anymoe.ops import plain


@contextlib.contextmanager
def backend(tensor: torch.Tensor) -> Iterator[ModuleType]:
    """`anymoe.kernels` with the tensor's device current, or `anymoe.ops.plain`. Only the first imports Triton."""
    if tensor.is_cpu and os.environ.get("TRITON_INTERPRET") != "1":
        yield plain
    else:
        with torch.accelerator.device_index(tensor.device.index):  # Triton launches on the current device
            yield importlib.import_module("anymoe.kernels")
