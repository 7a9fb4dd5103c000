"""The report to send in: every operator tested and timed beside PyTorch, and the neighbouring tiles tried.

Many processes first test and compile. One then times what passed, alone on the GPU. This process runs no kernel, and
saves the report after every result.
"""

import dataclasses
import functools
import importlib
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from anymoe.bench.measure import forward_and_backward
from anymoe.bench.operators import time_operator
from anymoe.catalog.operators import OPERATORS
from anymoe.doctor.anonymous import anonymous
from anymoe.doctor.machine import add_gpus, add_versions
from anymoe.doctor.report import NOT_RUN, Report
from anymoe.doctor.self_test import add_faults, examine_operator, refusal
from anymoe.doctor.workers import Failure, Job, Worker, run_jobs, stop_all
from anymoe.shapes import Shape

Jobs = dict[Any, Job]

_PATIENCE = 900  # seconds for one job, which may compile a dozen kernels
_WORKER_GIB = 6  # of the GPU's memory, and of the host's
_TIMED = {"cuda": (Shape(2048, 768, 32, 8), 4096), "cpu": (Shape(64, 32, 4, 2), 16)}


class Effort(NamedTuple):
    timing_starts: float  # seconds after the start, if the tests are done by then
    end: float
    duration_ms: int  # of one timing
    problems: int | None  # for each tile


FULL, QUICK = Effort(math.inf, math.inf, 200, None), Effort(40, 54, 20, 1)


def _warm_up(device: torch.device) -> None:
    torch.set_num_threads(1)  # the other cores have workers of their own
    if device.type == "cuda":
        importlib.import_module("anymoe.bench.tiles")
        torch.empty(1, device=device)


def _on(device: torch.device, function: Callable[..., Any], *arguments: Any) -> Any:
    """In a worker. It waits for the GPU, so that an illegal access is laid to the job that made it."""
    result = function(*arguments, device)
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    return result


def _examine(name: str, device: torch.device) -> str:
    return examine_operator(OPERATORS[name], device)


def _compile(name: str, shape: Shape, tokens: int, device: torch.device) -> str:
    """Leaves the operator's kernels in Triton's cache, for the process that times them."""
    if cause := refusal(OPERATORS[name], device):
        return cause
    forward_and_backward(OPERATORS[name].build(shape, tokens, torch.bfloat16, device))()
    return "ok"


def _searches(device: torch.device) -> dict[str, Any]:
    if device.type == "cpu":
        return {}
    from anymoe.bench.tiles import PROBLEMS, candidates

    return {field: (candidates(field), problems) for field, problems in PROBLEMS.items()}


def _tile(function: str, *arguments: Any) -> Any:
    """By name, as the search imports Triton, and a report must be written where that fails."""
    return getattr(importlib.import_module("anymoe.bench.tiles"), function)(*arguments)


def _mixed(*groups: Jobs) -> Jobs:
    """One of each in turn, so that a deadline leaves some of each."""
    return dict(filter(None, itertools.chain(*itertools.zip_longest(*(group.items() for group in groups)))))


def _most_workers(report: Report) -> int:
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    gib = min([host, *(gpu["memory_gib"] for gpu in report.gpus[:1])])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(16, cores, int(gib // _WORKER_GIB)))


class Survey:
    """Of the first GPU, or else of the CPU. `start` is when the command began, by the monotonic clock."""

    def __init__(self, file: Path, effort: Effort, start: float, progress: Callable[[str], None]) -> None:
        self.file, self.effort, self.start, self.progress = file, effort, start, progress
        self.machine = Report()
        add_versions(self.machine)
        add_gpus(self.machine)
        self.device = torch.device("cuda", 0) if self.machine.gpus else torch.device("cpu")
        self.tested = dict.fromkeys(OPERATORS, NOT_RUN)
        self.times: dict[str, dict[str, Any]] = {name: {"result": NOT_RUN} for name in OPERATORS}
        self.tiles: dict[tuple[str, Any], dict[str, Any]] = {}  # by field and tile
        self.problems: dict[str, Any] = {}  # by field

    def run(self, jobs: int | None) -> Report:
        self._save()
        if os.environ.get("TRITON_INTERPRET") != "1":  # a fault already
            warm_up = functools.partial(_warm_up, self.device)
            timer, *workers = (Worker(warm_up) for _ in range(1 + (jobs or _most_workers(self.machine))))
            try:
                for worker in (timer, *workers):
                    worker.start()
                compiled = self._test(workers)
                stop_all(workers)
                self._time(compiled, timer)
            finally:
                stop_all([timer, *workers])
        return self._save()

    def _job(self, function: Callable[..., Any], *arguments: Any) -> Job:
        return functools.partial(_on, self.device, function, *arguments)

    def _results(self, jobs: Jobs, workers: list[Worker]) -> Iterator[tuple[Any, Any]]:
        """A failure comes as "failed: ...". Each is saved when the caller has noted it."""
        for count, (key, result) in enumerate(run_jobs(jobs, workers, _PATIENCE, self.start + self.effort.end), 1):
            yield key, f"failed: {anonymous(result.cause)}" if isinstance(result, Failure) else result
            self.progress(f"{count} of {len(jobs)}: {' '.join(map(str, key))}")
            self._save()

    def _test(self, workers: list[Worker]) -> set[Any]:
        """Returns the operators and tiles that are ready to be timed."""
        jobs: Jobs = {("find", "tiles"): self._job(_searches)}
        jobs |= {("test", name): self._job(_examine, name) for name in OPERATORS}
        ready = set()
        for (kind, key), result in self._results(jobs, workers):
            if kind == "find":  # if Triton cannot even describe the GPU, every operator's test will say why
                jobs |= self._preparations(result if isinstance(result, dict) else {})
            elif kind == "test":
                self.tested[key] = result
            elif result == "ok":
                ready.add(key)
            else:
                (self.times if kind == "compile" else self.tiles)[key]["result"] = result
            if time.monotonic() > self.start + self.effort.timing_starts and NOT_RUN not in self.tested.values():
                break
        return ready

    def _preparations(self, searches: dict[str, Any]) -> Jobs:
        for field, (candidates, problems) in searches.items():
            self.problems[field] = problems[: self.effort.problems]
            self.tiles |= {(field, tile): {"tile": tile, "result": NOT_RUN} for tile in candidates}
        sizes = _TIMED[self.device.type]
        operators: Jobs = {("compile", name): self._job(_compile, name, *sizes) for name in OPERATORS}
        tiles: Jobs = {("try", key): self._job(_tile, "try_tile", *key, self.problems[key[0]]) for key in self.tiles}
        return _mixed(operators, tiles)

    def _time(self, ready: set[Any], timer: Worker) -> None:
        sizes, ms = _TIMED[self.device.type], self.effort.duration_ms
        operators: Jobs = {}
        for name, verdict in self.tested.items():
            if verdict != "ok":
                self.times[name]["result"] = NOT_RUN if verdict == NOT_RUN else "not timed, as its test was not ok"
            elif name in ready:
                operators["time", name, 0] = self._job(time_operator, name, *sizes, ms)
        fit = [key for key in self.tiles if key in ready]
        turns = [*((key, 0) for key in fit), *((key, 1) for key in reversed(fit))]  # the card warms up meanwhile
        tiles: Jobs = {
            ("time", key, turn): self._job(_tile, "time_tile", *key, self.problems[key[0]], ms) for key, turn in turns
        }
        for (_, key, _), result in self._results(_mixed(operators, tiles), [timer]):
            entry = self.times[key] if key in self.times else self.tiles[key]
            if isinstance(result, str):
                entry["result"] = result
            elif isinstance(result, dict):
                entry.update(result, result="ok")
            elif not entry["result"].startswith("failed"):
                pairs = zip(entry.get("ms", result), result, strict=True)
                entry.update(result="ok", ms=[round(statistics.mean(pair), 4) for pair in pairs])

    def _save(self) -> Report:
        findings = [dataclasses.replace(found, problem=anonymous(found.problem)) for found in self.machine.findings]
        report = dataclasses.replace(self.machine, self_test={str(self.device): self.tested}, findings=findings)
        add_faults(report, self.device, {name: text for name, text in self.tested.items() if text.startswith("failed")})
        shape, tokens = _TIMED[self.device.type]
        sizes = {name: getattr(shape, name) for name in ("hidden", "intermediate", "experts", "top_k")}
        tiles = {field: [entry for key, entry in self.tiles.items() if key[0] == field] for field in self.problems}
        seconds = round(time.monotonic() - self.start)
        report.survey = {"seconds": seconds, **sizes, "tokens": tokens, "times": self.times, "tiles": tiles}
        entries = {f"{name} at {tokens} tokens": entry for name, entry in self.times.items()}
        entries |= {f"the {field} tile {tuple(tile)}": entry for (field, tile), entry in self.tiles.items()}
        for name, entry in entries.items():
            if entry["result"].startswith("failed"):
                report.fault(f"{name} {entry['result']}", "Send in this report.")
        results = [*self.tested.values(), *(entry["result"] for entry in entries.values())]
        if NOT_RUN in results:
            report.warn(
                f"{results.count(NOT_RUN)} of {len(results)} tests and timings were not run",
                "Without --quick, and left to end, it runs them all.",
            )
        self.file.write_text(report.to_json() + "\n")
        return report
