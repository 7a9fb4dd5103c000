"""Which GPU the next launch goes to, as Triton's active driver tells it."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
import triton

from anymoe.kernels.addressing import INTERPRETED
from anymoe.kernels.launch import setting
from anymoe.operands import DIALECTS
from anymoe.targets import TARGETS, Target, unlisted

# So few processors that the persistent loops of small problems go round.
_INTERPRETER = dataclasses.replace(TARGETS["sm_90"], processors=3)
_assumed: list[Target] = []  # shared by all threads, since autograd launches from its own


@functools.cache
def _describe(driver: Any, device: int) -> Target:
    found = driver.get_current_target()
    limits = driver.utils.get_device_properties(device)
    name = f"sm_{found.arch}" if found.backend == "cuda" else str(found.arch)
    if name in TARGETS:
        if cause := TARGETS[name].too_old(triton.__version__):
            raise RuntimeError(f"{cause}, which this GPU is. Upgrade PyTorch, which brings a newer Triton")
        return dataclasses.replace(TARGETS[name], processors=limits["multiprocessor_count"])
    return unlisted(name, limits["max_shared_mem"], limits["multiprocessor_count"], found.warp_size)


def _assumption() -> Target | None:
    return _assumed[-1] if _assumed else None


def current_target() -> Target:
    """The current device's row of the target table, or one made from its driver's limits."""
    return setting(_assumption) or real_target()


def real_target() -> Target:
    """`current_target`, whatever is assumed."""
    if INTERPRETED.value:
        return _INTERPRETER
    driver = triton.runtime.driver.active
    return _describe(driver, driver.get_current_device())


@contextlib.contextmanager
def assume_target(target: Target) -> Iterator[None]:
    """Launch with another target's tiles and load path, so that one GPU can test them all."""
    _assumed.append(target)
    try:
        yield
    finally:
        _assumed.pop()


def fp8_dtypes() -> list[torch.dtype]:
    """The FP8 types that this back end takes, its default first."""
    target = current_target()
    if target.fp8 is None:
        able = "sm_89, gfx942 or gfx1200, or a later GPU of the same line"
        raise ValueError(f"this GPU is {target.name}, which has no FP8 matrix units; FP8 needs {able}")
    return [DIALECTS[target.fp8]]


def _fp32_precision() -> str:
    return torch.backends.cuda.matmul.fp32_precision


def dot_precision(target: Target, dtype: torch.dtype) -> str:
    """PyTorch's setting for fp32 products. Triton on its own would always take TF32."""
    wanted = dtype == torch.float32 and setting(_fp32_precision) == "tf32"
    return "tf32" if wanted and target.tf32 else "ieee"
