"""The caller's side of a check. All the work is done in a new process, which is what leaves the caller's Triton state,
caches and GPU alone, whatever it has launched before and whether or not it interprets kernels."""

import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from anymoe.check.recording import Settings
from anymoe.check.report import Finding, Report
from anymoe.check.subject import Subject, find_subject
from anymoe.targets import TARGETS, find_target

_INSIDE = "ANYMOE_CHECK_RUNNING"
# These would change what is compiled, hide the IR, or write to the user's folders.
_DROPPED = (
    "TRITON_INTERPRET",
    "TRITON_OVERRIDE_ARCH",
    "TRITON_KERNEL_OVERRIDE",
    "TRITON_KERNEL_DUMP",
    "TRITON_CACHE_MANAGER",
    "TRITON_REMOTE_CACHE_BACKEND",
    "TRITON_STORE_BINARY_ONLY",
    "TRITON_DISABLE_LINE_INFO",
)


def run(
    function: Callable[[Any], object] | str | os.PathLike[str],
    targets: str | Iterable[str] | None = None,
    *,
    strict: bool = False,
    timeout: float = 120,
    overflow_only: bool = False,
    values: Mapping[str, int | Sequence[int]] | None = None,
) -> Report:
    """Checks every kernel that a function launches, on each target. Needs no GPU.

    Args:
        function: takes the device to make its tensors on. It runs in another process, so it must be defined at the top
            level of a module, or be a `functools.partial` of such a function. May also be "FILE.py:FUNCTION", or the
            path of a file that `torch.compile` wrote.
        targets: architectures ("sm_120") or products ("mi300x"); by default all that the installed Triton knows.
        strict: makes warnings errors.
        timeout: seconds allowed for the function, and for each compilation and analysis.
        overflow_only: skips the compiler, and with it every finding that needs the compiled kernel.
        values: what the host reads from a tensor at each "FILE.py:LINE": a number, or one for each element.

    Raises:
        ValueError: for a bad argument. Whatever goes wrong after that is in the report.
    """
    return run_with_progress(function, targets, strict, timeout, overflow_only, values, lambda target, done: None)


def run_with_progress(
    function: Callable[[Any], object] | str | os.PathLike[str],
    targets: str | Iterable[str] | None,
    strict: bool,
    timeout: float,
    overflow_only: bool,
    values: Mapping[str, int | Sequence[int]] | None,
    progress: Callable[[str, float], None],
) -> Report:
    """As `run`. Tells `progress` the target in hand and the share of all the work that is done."""
    if _INSIDE in os.environ:
        raise RuntimeError(
            "the file under check starts a check as it loads; put that under `if __name__ == '__main__'`"
        )
    names = _architectures(TARGETS if targets is None else targets)
    if not (isinstance(timeout, int | float) and 0 < timeout <= 1e6):
        raise ValueError(f"timeout is {timeout!r}, but must be a positive number of seconds, at most 1e6")
    settings = Settings(timeout, overflow_only, _by_place({} if values is None else values))
    subject = find_subject(function)
    if find_spec("triton") is None:
        raise ValueError("the checker needs Triton: pip install triton")

    report, left = Report("unknown", list(names), overflow_only=overflow_only), list(names)
    with tempfile.TemporaryDirectory(prefix="anymoe-check-", ignore_cleanup_errors=True) as folder:
        log = Path(folder, "output.txt")
        for message in _converse(subject, names, settings, log):
            match message:
                case ("version", version):
                    report.triton_version = version
                case ("progress", target, share):
                    progress(target, (names.index(target) + share) / len(names))
                case ("unsupported", target, cause):
                    left.remove(target)
                    if targets is None:
                        report.targets.remove(target)
                    else:
                        report.findings.append(Finding("unchecked", "compile", target, None, f"{cause}."))
                case ("result", target, kernels, findings):
                    left.remove(target)
                    report.kernels += kernels
                    report.findings += findings
        cause = "The checking process died.\n" + log.read_text(errors="replace")[-2000:].strip()
        report.findings += [Finding("unchecked", "crash", target, None, cause) for target in left]
    if strict:
        report.findings = [replace(x, severity="error") if x.severity == "warning" else x for x in report.findings]
    return report


def _architectures(targets: str | Iterable[str]) -> list[str]:
    given = list(targets) if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]
    if not given:
        raise ValueError("targets is empty, but must name at least one target, or be None for all")
    return list(dict.fromkeys(find_target(str(name)).name for name in given))


def _by_place(values: Mapping[str, int | Sequence[int]]) -> dict[tuple[str, int], int | list[int]]:
    if not isinstance(values, Mapping):
        raise ValueError(f"values is {values!r}, but must map 'FILE.py:LINE' to a number or a list")
    found: dict[tuple[str, int], int | list[int]] = {}
    for place, value in values.items():
        if not (match := re.fullmatch(r"(.+):(\d+)", str(place))):
            raise ValueError(f"a value's place is {place!r}, but must be 'FILE.py:LINE'")
        if not all(isinstance(x, int) for x in (value if isinstance(value, list | tuple) else [value])):
            raise ValueError(f"the value at {place} is {value!r}, but must be an integer or a list of them")
        found[os.path.normpath(match[1]), int(match[2])] = value if isinstance(value, int) else list(value)
    return found


def _converse(subject: Subject, targets: list[str], settings: Settings, log: Path) -> Iterator[tuple[Any, ...]]:
    """Starts the worker and yields what it sends. What it prints goes to the log."""
    environment = {name: value for name, value in os.environ.items() if name not in _DROPPED}
    environment |= dict.fromkeys(("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), str(log.parent))
    environment |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", _INSIDE: "1"}
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    ours, theirs = multiprocessing.Pipe()
    command = [sys.executable, "-P", "-u", "-m", "anymoe.check.worker", str(theirs.fileno())]
    with theirs, log.open("wb") as output:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    try:
        with ours, contextlib.suppress(EOFError, ConnectionError):
            ours.send((subject, targets, settings))
            while (message := ours.recv()) is not None:
                yield message
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it left running
        process.wait()
