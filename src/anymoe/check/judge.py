"""Compiles and analyses what was recorded for one target, and turns the results into findings."""

import os
import re
import signal
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from anymoe.check import dots, limits
from anymoe.check.compiled import Compiled, Failure
from anymoe.check.forks import Outcome, run_forked
from anymoe.check.known_faults import known_faults
from anymoe.check.limits import Fault
from anymoe.check.overflow import Place, Problem, analyse
from anymoe.check.recording import Launch, Recording, Variant, refusals
from anymoe.check.report import Finding, Kernel
from anymoe.check.triton_internals import compile_variant, translate_variant

_HOST_READ = (
    "The host reads a tensor's values here. The checker has none, and answered as if they were all 1. Give the "
    "largest that you expect with `--value {}:{}=N`."
)
_GUESSED = Problem("Its sizes follow from values that the host reads, so it was not checked at its real sizes.")


@dataclass
class _Result:
    built: Compiled | Failure | None  # None after a time-out
    problems: dict[Launch, list[Problem]] = field(default_factory=dict)
    unfinished: Fault | None = None  # why some launches were not analysed


class Judge:
    """`progress` is told the share of the compilations that are done."""

    def __init__(self, recording: Recording, progress: Callable[[float], None]) -> None:
        self.recording, self.target, self.progress = recording, recording.target, progress
        self.timeout, self.overflow_only = recording.settings.timeout, recording.settings.overflow_only
        self.results: dict[Variant, _Result] = {}
        self.advice: dict[Variant, str] = {}
        self.findings: dict[tuple[object, ...], Finding] = {}

    def report(self) -> tuple[list[Kernel], list[Finding]]:
        launches: dict[Variant, dict[Launch, None]] = defaultdict(dict)
        for call in self.recording.calls:
            for launch in call:
                launches[launch.variant][launch] = None
        work = [(variant, list(own)) for variant, own in launches.items()]
        for index, outcome in run_forked([partial(self._examine, *job) for job in work], self.timeout):
            self.results[work[index][0]] = _interpret(outcome, work[index][1], self.recording.origins)
            self.progress(len(self.results) / len(work))
        for call in self.recording.calls:
            self._judge(call)
        for file, line in self.recording.host_reads:
            message = _HOST_READ.format(os.path.basename(file), line)
            self.findings[file, line] = Finding("warning", "host-read", self.target.name, None, message, file, line)
        for place in sorted(self.recording.settings.values.keys() - self.recording.answered):
            message = "A value was given for this line, but the host read none there."
            self.findings[place] = Finding("warning", "host-read", self.target.name, None, message, *place)
        refused = [Kernel(name, self.target.name, not_applicable=why) for name, why in refusals.items()]
        return [self._kernel(variant) for variant in launches] + refused, list(self.findings.values())

    def _examine(self, variant: Variant, launches: list[Launch]) -> Iterator[Compiled | Failure | list[Problem]]:
        """Runs in a fork."""
        yield (built := (translate_variant if self.overflow_only else compile_variant)(variant, self.target))
        if isinstance(built, Compiled):
            ir = built.ir
            for copy, origin in self.recording.origins.items():
                ir = ir.replace(copy, origin.replace("\\", "\\\\").replace('"', "\\22"))
            for launch in launches:
                if launch.grid is None:
                    yield [Problem("It was not launched, so its indexing could not be checked.")]
                else:
                    problems = analyse(ir, [parameter.value for parameter in launch.parameters], launch.grid)
                    yield problems + [_GUESSED] * (launch in self.recording.guessed)

    def _kernel(self, variant: Variant) -> Kernel:
        result = self.results[variant]
        if not isinstance(built := result.built, Compiled):
            return Kernel(variant.name, self.target.name, variant.config)
        values = [problem.value for problems in result.problems.values() for problem in problems]
        doubted = values or result.unfinished
        verdict = "overflow" if any(value is not None for value in values) else "unknown" if doubted else "safe"
        if self.overflow_only:
            return Kernel(variant.name, self.target.name, variant.config, overflow=verdict)
        figures = built.shared_memory, built.tensor_memory, built.registers
        return Kernel(variant.name, self.target.name, variant.config, *figures, verdict, None, dots.instructions(built))

    def _add(self, variant: Variant, fault: Fault, place: Place | None = None) -> None:
        """Keeps one finding of a kind for each line of a kernel: the one with the greatest value."""
        severity, kind, message, value, limit = fault
        file, line = place or variant.place
        file = self.recording.origins.get(file, file)
        several = kind in ("argument", "dtype", "emulated", "known-fault")  # which the first words tell apart
        subject = re.split(" is |: ", message)[0] if several else message if kind == "compile" else ""
        key = (severity, kind, variant.name, file, line, subject)
        if key not in self.findings or abs(value or 0) > abs(self.findings[key].value or 0):
            finding = Finding(severity, kind, self.target.name, variant.name, message, file, line, value, limit)
            self.findings[key] = finding

    def _excess(self, built: Compiled) -> tuple[str, str, int, int] | None:
        """(kind, unit, needed, available) of a memory that is too small."""
        if built.shared_memory > self.target.shared_memory:
            return "shared-memory", "B of shared memory", built.shared_memory, self.target.shared_memory
        if built.tensor_memory > self.target.tensor_memory:
            return "tensor-memory", "columns of tensor memory", built.tensor_memory, self.target.tensor_memory
        return None

    def _judge(self, call: tuple[Launch, ...]) -> None:
        """One launch, or the configs of an autotuned one."""
        results = {launch: self.results[launch.variant].built for launch in call}
        compiled = {launch: built for launch, built in results.items() if isinstance(built, Compiled)}
        excesses = {launch: excess for launch, built in compiled.items() if (excess := self._excess(built))}
        fitting = {launch: built for launch, built in compiled.items() if launch not in excesses}
        hopeless = not fitting and None not in results.values()
        for launch, built in results.items():
            config = f" ({launch.variant.config})" if len(call) > 1 else ""
            if built is None:
                message = f"The compiler did not finish within {self.timeout:g} s{config}."
                self._add(launch.variant, Fault("unchecked", "timeout", message))
            elif isinstance(built, Failure):
                skipped = built.skippable and not hopeless
                lead = "The autotuner will skip a config that does not compile" if skipped else "Does not compile"
                severity = "warning" if skipped else "error"
                self._add(launch.variant, Fault(severity, "compile", f"{lead}: {built.cause}"))
            for fault in limits.arguments(launch):
                self._add(launch.variant, fault)
        if excesses:
            nearest = min(excesses, key=lambda launch: excesses[launch][2] / max(excesses[launch][3], 1))
            kind, unit, needed, available = excesses[nearest]
            message = f"Needs {needed:,} {unit}, and {available:,} are available ({nearest.variant.config})."
            if len(call) > 1:
                message = f"{len(excesses)} of {len(call)} configs do not fit. The smallest of them n{message[1:]}"
            message += self._fewer_stages(nearest.variant)
            self._add(nearest.variant, Fault("error" if hopeless else "warning", kind, message, needed, available))
        for launch, built in (fitting or compiled).items():  # a config that does not fit is never chosen
            self._judge_launch(launch, built, len(call) > 1)

    def _judge_launch(self, launch: Launch, built: Compiled, tuned: bool) -> None:
        variant = launch.variant
        result = self.results[variant]
        if result.unfinished:
            self._add(variant, result.unfinished)
        for problem in result.problems.get(launch, []):
            severity, kind = ("warning", "unknown") if problem.value is None else ("error", "overflow")
            self._add(variant, Fault(severity, kind, problem.message, problem.value), problem.place)
        if self.overflow_only:
            return
        for fault in limits.grid(launch, built.metadata["num_warps"], self.target):
            self._add(variant, fault)
        for fault in limits.dtypes(built.ir, self.target):
            self._add(variant, fault)
        for fault, place in (*dots.emulated(built, self.target), *known_faults(built, launch, self.target)):
            self._add(variant, fault._replace(message=f"{fault.message} Seen with {variant.config}."), place)
        if built.spilled:
            message = f"{'A config spills' if tuned else 'Spills'} registers: {built.spilled:,} B a thread"
            self._add(variant, Fault("warning", "spill", f"{message} ({variant.config}).", built.spilled))

    def _fewer_stages(self, variant: Variant) -> str:
        """Finds the most pipeline stages that fit, by compiling."""

        def attempts() -> Iterator[tuple[int, Compiled | Failure]]:
            for stages in range(max(variant.stages.values()) - 1, 0, -1):
                yield stages, (built := compile_variant(variant, self.target, stages))
                if isinstance(built, Compiled) and not self._excess(built):
                    return

        if variant not in self.advice:
            [(_, outcome)] = run_forked([attempts], self.timeout)
            self.advice[variant] = "" if outcome.status else " No smaller stage count fits: shrink the tile."
            for stages, built in outcome.results:
                if isinstance(built, Compiled) and not self._excess(built):
                    change = ", ".join(f"{name}={stages}" for name, count in variant.stages.items() if count > stages)
                    columns = f" and {built.tensor_memory} columns" * bool(built.tensor_memory)
                    self.advice[variant] = f" It fits with {change}, which needs {built.shared_memory:,} B{columns}."
        return self.advice[variant]


def _interpret(outcome: Outcome, launches: list[Launch], origins: dict[str, str]) -> _Result:
    """A job's outcome. The job yields its compilation, then each launch's problems, and may die at any point."""
    output = outcome.output
    for copy, origin in origins.items():
        output = output.replace(copy, origin)
    complaints = re.findall(r"^(?:.*\berror: |LLVM ERROR|.*Assertion `|UNREACHABLE).*", output, re.MULTILINE)
    said = "".join(f"\n{line[:400]}" for line in list(dict.fromkeys(complaints))[:3])
    if not outcome.results:
        if outcome.timed_out or outcome.status == -signal.SIGKILL:
            return _Result(None)
        return _Result(Failure(f"the compiler died with status {outcome.status}.{said or output[-1000:]}"))
    built, *analysed = outcome.results
    if isinstance(built, Failure):
        return _Result(Failure(built.cause + (said if "PassManager" in built.cause else ""), built.skippable))
    result = _Result(built, dict(zip(launches, analysed, strict=False)))
    if len(analysed) < len(launches):
        why = "ran out of time" if outcome.timed_out else f"failed: {output.strip().rpartition(chr(10))[2]}"
        kind = "timeout" if outcome.timed_out else "crash"
        result.unfinished = Fault("unchecked", kind, f"The overflow analysis {why}.")
    return result
