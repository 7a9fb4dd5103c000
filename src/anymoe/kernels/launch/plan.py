"""Turns a step into a plan: a function that tests its guards, and then only allocates and launches."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton

from anymoe.kernels.launch.compiling import compile_side_by_side
from anymoe.kernels.launch.recording import RECORDING, Recording, setting
from anymoe.kernels.launch.sizes import Size
from anymoe.kernels.launch.tensors import Buffer, row_major
from anymoe.private.torch import ORDINARY_TYPES, quick_allocator, subclasses_heard
from anymoe.private.triton import entry_point, hooked

Plan = Callable[[Sequence[Any]], Any]  # gives the step's results, or None for a call that it does not serve
_planning = threading.RLock()
_SOURCE = """\
def plan(arguments):
    if len(arguments) != {count}:
        return None
    {names}, = arguments
    try:
        if not ({guards}):
            return None
    except RuntimeError:  # from a tensor that has no memory of its own
        return None
    if current_device() != {device}:
        with device_index({device}):
            return plan(arguments)
    stream = current_stream({device})
    empty = filling_empty if deterministic() else quick_empty
    {lines}
"""


def can_plan() -> bool:
    """The interpreter needs real tensors, and a profiler's hooks need Triton's own launches."""
    return not (triton.knobs.runtime.interpret or hooked())


def make_plan(
    step: Callable[..., Any], arguments: Sequence[Any], varying: Sequence[bool], device: torch.device
) -> Plan:
    """The plan of `step(*arguments)`, with its kernels compiled. Their device must be the current one.

    It serves other values of the numbers that are `varying`, and of all but the last of several sizes of such tensors.
    """
    with _planning:
        driver = triton.runtime.driver.active
        recording = Recording(device, driver.get_current_target().backend == "hip")
        token = RECORDING.set(recording)
        try:
            setting(hooked)
            traced = [_trace(recording, f"a{at}", value, varying[at]) for at, value in enumerate(arguments)]
            with subclasses_heard():
                recording.write(f"return {recording.code(step(*traced))}")
        finally:
            RECORDING.reset(token)

        def filling_empty(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

        names = {f"c{number}": value for number, value in enumerate(recording.constants.values())}
        names |= {"current_device": driver.get_current_device, "current_stream": driver.get_current_stream}
        names |= {"device_index": torch.accelerator.device_index, "ordinary_types": ORDINARY_TYPES}
        names |= {"deterministic": torch.are_deterministic_algorithms_enabled, "filling_empty": filling_empty}
        names["quick_empty"] = quick_allocator(device) or filling_empty
        compile_side_by_side(recording.variants)
        for variant in filter(None, (line.variant for line in recording.lines)):
            compiled = names[f"{variant.name}_compiled"] = variant.compile()  # Triton unloads one that nobody holds
            names[variant.name], names[f"{variant.name}_fixed"] = entry_point(compiled)

        source = _SOURCE.format(
            count=len(arguments),
            names=", ".join(f"a{at}" for at in range(len(arguments))),
            guards="\n            and ".join(recording.guards),
            device=driver.get_current_device(),
            lines="\n    ".join(_with_allocations(recording)),
        )
        exec(compile(source, "<anymoe plan>", "exec"), names)
        names["plan"].source = source
        return names["plan"]


def _trace(recording: Recording, name: str, value: Any, varies: bool) -> Any:
    """What the step gets for an argument. Sizes of 0 and 1 stay fixed: they take other paths, and need no guards."""
    guards = recording.guards

    def number(code: str, now: Any, free: bool) -> Any:
        if not (free and now > 1):
            guards[f"{code} == {now}"] = None
            return now
        guards[f"({(symbol := f'n{len(guards)}')} := {code}) > 1"] = None
        return Size(symbol, now, guards)

    if value is None or type(value) is bool:
        guards[f"{name} is {value}"] = None
        return value
    if not isinstance(value, torch.Tensor):
        guards[f"type({name}) is {recording.constant(type(value))}"] = None
        if varies:
            return number(name, value, True) if type(value) is int else Size(name, value, guards)
        guards[f"{name} == {recording.code(value)}"] = None
        return value

    shape, strides = tuple(value.shape), value.stride()
    guards[f"type({name}) in ordinary_types"] = None
    if varies and max(shape[:-1] or shape, default=0) > 1:
        guards[f"len({name}_shape := {name}.shape) == {len(shape)}"] = None
        last = max(len(shape) - 1, 1)
        usual = strides == row_major(shape)
        shape = tuple(number(f"{name}_shape[{dim}]", size, dim < last) for dim, size in enumerate(shape))
        free = (number(f"{name}.stride({dim})", stride, True) for dim, stride in enumerate(strides))
        strides = row_major(shape) if usual else tuple(free)
    else:
        guards[f"{name}.shape == {shape}"] = None
    guards[f"{name}.stride() == {recording.code(strides)}"] = None
    guards[f"{name}.dtype is {recording.constant(value.dtype)}"] = None
    guards[f"{name}.device == {recording.constant(value.device)}"] = None
    guards[f"({name}_at := {name}.data_ptr()) & 15 == {value.data_ptr() & 15}"] = None
    # A lazy tensor of zeros has no address, and a lazily negated one has the wrong values at its own.
    guards[f"{name}_at and not {name}.is_neg()" if value.numel() else "True"] = None
    nbytes = Size(f"{name}.untyped_storage().nbytes()", value.untyped_storage().nbytes(), guards)
    return recording.tensor(Buffer(name, nbytes, value.data_ptr() & 15), shape, strides, value.dtype)


def _with_allocations(recording: Recording) -> list[str]:
    """The lines, with each buffer allocated before its first use and freed after its last."""
    last = {buffer: line for line in recording.lines for buffer in line.buffers if buffer.allocation}
    lines, made = [], set()
    for line in recording.lines:
        buffers = [buffer for buffer in dict.fromkeys(line.buffers) if buffer.allocation]
        lines += [f"{new.name}_at = ({new.name} := {new.allocation}).data_ptr()" for new in buffers if new not in made]
        made.update(buffers)
        lines.append(line.code)
        lines += [f"del {old.name}" for old in buffers if last[old] is line and line is not recording.lines[-1]]
    return lines
