"""Triton's private names: what lets a plan launch a compiled kernel without binding its arguments again."""

from typing import Any

import triton

from anymoe.private import require

require("triton.compiler:CompiledKernel.run")
require("triton.runtime.jit:KernelParam.is_constexpr")
require("triton.runtime.jit:JITFunction.create_binder")
require("triton.knobs:runtime.launch_enter_hook")
_knobs = triton.knobs.runtime


def parameters(kernel: Any) -> list[tuple[bool, bool]]:
    """For each: whether it is a constexpr, and whether Triton compiles for an integer's being 1 or a multiple of 16."""
    return [(parameter.is_constexpr, not parameter.do_not_specialize) for parameter in kernel.params]


def open_cache(kernel: Any, device: int) -> None:
    """Triton makes a kernel's cache on first use, and threads that did so together would each get their own.

    It also hashes the source then. If that failed unseen, the kernel would keep a placeholder for its key.
    """
    kernel.device_caches[device], kernel.cache_key


def build_launcher(compiled: Any) -> None:
    """Triton 3.6 runs a C compiler when it loads a kernel. This leaves the result in its cache, and loads nothing."""
    if compiled.module is None:
        triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def entry_point(compiled: Any) -> tuple[Any, tuple[Any, ...]]:
    """`run, fixed`, for `run(x, y, z, stream, *fixed, *arguments)`. It loads the kernel, and will call no hooks."""
    compiled[1, 1, 1]  # unlike `run`, this loads it again after a failure, as for want of memory
    return compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)


def hooked() -> bool:
    """Whether a profiler such as Proton has asked to hear of each launch."""
    before, after = _knobs.launch_enter_hook, _knobs.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))
