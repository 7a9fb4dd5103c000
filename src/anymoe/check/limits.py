"""The checks that only compare a launch with its target."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from anymoe.check.recording import Launch
from anymoe.targets import Target

_MOST_THREADS = 1024
_FP8 = {"f8E4M3FN": "e4m3fn", "f8E5M2": "e5m2", "f8E4M3FNUZ": "e4m3fnuz", "f8E5M2FNUZ": "e5m2fnuz"}
_OTHER_DIALECT = {"e4m3fn": "e4m3fnuz", "e4m3fnuz": "e4m3fn", "e5m2": "e5m2fnuz", "e5m2fnuz": "e5m2"}


class Fault(NamedTuple):
    """A `Finding` that has no kernel or place yet."""

    severity: str
    kind: str
    message: str
    value: int | None = None
    limit: int | None = None


def arguments(launch: Launch) -> Iterator[Fault]:
    for parameter in launch.parameters:
        if isinstance(parameter.value, int) and (match := re.fullmatch(r"([iu])(8|16|32|64)", parameter.type)):
            size = 1 << int(match[2])
            low, high = (-size // 2, size // 2 - 1) if match[1] == "i" else (0, size - 1)
            if not low <= parameter.value <= high:
                message = (
                    f"`{parameter.name}` is {parameter.value:,}, which does not fit its {parameter.type} parameter."
                )
                if parameter.name.isidentifier():
                    message += " Annotate it `tl.int64`, or not at all: `int` means 32 bits."
                yield Fault("error", "argument", message, parameter.value, high)


def grid(launch: Launch, warps: int, target: Target) -> Iterator[Fault]:
    threads = warps * target.warp_size
    if threads > _MOST_THREADS:
        message = f"{warps} warps are {threads:,} threads, and a program may have {_MOST_THREADS:,}."
        yield Fault("error", "grid", message, threads, _MOST_THREADS)
    # HIP counts an axis in threads, in 32 bits. It reports 65,536 for the later axes, but may not hold launches to it.
    limits = (2**31 - 1, 65_535, 65_535) if target.backend == "cuda" else ((2**32 - 1) // threads, 65_536, 65_536)
    for axis, (size, limit) in enumerate(zip(launch.grid or (), limits, strict=False)):
        if not 0 <= size <= limit:
            severity = "warning" if target.backend == "hip" and axis and 0 < size < 2**31 else "error"
            message = f"Axis {axis} of the grid has {size:,} programs, of {limit:,} allowed."
            yield Fault(severity, "grid", message, size, limit)


def dtypes(ir: str, target: Target) -> Iterator[Fault]:
    def used(text: str) -> list[str]:
        return [name for spelling, name in _FP8.items() if re.search(spelling + r"\b", text)]

    for name in used(ir):
        if target.fp8 and name.endswith("uz") != target.fp8.endswith("uz"):
            message = f"float8_{name} is emulated here. This target's own format is float8_{_OTHER_DIALECT[name]}"
            yield Fault("warning", "dtype", f"{message}, which has another range and other bit patterns.")
    for name in used("\n".join(re.findall(r"tt\.dot .*", ir))) if target.fp8 is None else []:
        yield Fault("warning", "dtype", f"`tl.dot` on float8_{name} is emulated: there are no FP8 matrix units.")
    if "tt.dot_scaled" in ir and not target.microscaling:
        yield Fault("warning", "dtype", "`tl.dot_scaled` is emulated: the operands are widened to 16 bits.")
