"""Compiles a plan's kernels side by side. A step has up to six variants of Hopper's, of seconds each."""

import contextlib
import contextvars
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

from anymoe.private.triton import build_launcher, open_cache, parameters


@dataclass(frozen=True)
class Pointer:
    """All that Triton asks of a tensor when it compiles."""

    dtype: torch.dtype
    misalignment: int
    small: bool

    def data_ptr(self) -> int:
        return self.misalignment

    def ptr_range(self) -> int:
        return 0 if self.small else 2**31


class Variant(NamedTuple):
    """A launch as the compiler sees it."""

    name: str
    kernel: Any
    samples: tuple[Any, ...]
    options: dict[str, Any]

    def compile(self) -> Any:
        """In a new context, or a caller's `triton.AsyncCompileMode` would make a future of the result."""
        return contextvars.Context().run(self.kernel.warmup, *self.samples, grid=(1,), **self.options)


def _likeness(sample: Any, specialized: bool = True) -> Hashable:
    if isinstance(sample, tuple):
        return tuple(map(_likeness, sample))
    if type(sample) is int:
        return specialized and (sample == 1, sample % 16 == 0)
    return (sample.base, *sample.block_shape) if hasattr(sample, "block_shape") else sample


def compile_side_by_side(variants: list[Variant]) -> None:
    """Fills Triton's cache, once for launches that look alike. What fails here fails again where it is needed."""
    driver, distinct = triton.runtime.driver.active, {}
    device = driver.get_current_device()
    for variant in variants:
        open_cache(variant.kernel, device)
        pairs = zip(variant.samples, parameters(variant.kernel), strict=True)
        looks = [sample if constexpr else _likeness(sample, specialized) for sample, (constexpr, specialized) in pairs]
        distinct[id(variant.kernel), *looks] = variant

    def work(variant: Variant) -> None:
        with contextlib.suppress(Exception):
            driver.set_current_device(device)
            build_launcher(variant.compile())

    if len(distinct) > 1:
        with ThreadPoolExecutor() as pool:
            pool.map(work, distinct.values())
