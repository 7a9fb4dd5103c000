"""A report as a kernel-by-target table and a list of findings."""

import io
import re
import textwrap
from collections import Counter, defaultdict
from dataclasses import replace

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from anymoe.check.report import Finding, Report

_STYLES = {"error": "bold red", "unchecked": "bold magenta", "warning": "yellow"}  # worst first
_SHAPE = re.compile(r"\.m\d+n\d+k\d+|_\d+x\d+x\d+")
_LEGEND = "ok: compiles, fits and does not overflow. K: KiB of shared memory, at most."
_OVERFLOW_LEGEND = "ok: does not overflow. Nothing was compiled."


def as_text(report: Report) -> str:
    text = io.StringIO()
    show(report, Console(file=text, width=120, color_system=None))
    return text.getvalue()


def show(report: Report, console: Console) -> None:
    console.print(Text(f"Triton {report.triton_version}", "bold"))
    if names := list(dict.fromkeys(kernel.name for kernel in report.kernels)):
        columns = max(1, (console.width - max(map(len, names)) - 4) // 15)
        for first in range(0, len(report.targets), columns):
            console.print(_table(report, names, report.targets[first : first + columns]))
        console.print(Text(_OVERFLOW_LEGEND if report.overflow_only else _LEGEND, "dim"))
    if any(kernel.instructions for kernel in report.kernels):
        console.print(_instructions(report))
    shared = defaultdict(list)  # a finding that several targets have in common is shown once
    for finding in sorted(report.findings, key=lambda finding: list(_STYLES).index(finding.severity)):
        shared[replace(finding, target="")].append(finding.target)
    for finding, targets in shared.items():
        console.print(_describe(finding, targets), soft_wrap=True)
    console.print(Text("\n" + _conclusion(report, Counter(finding.severity for finding in shared)), "bold"))


def _table(report: Report, names: list[str], targets: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("kernel", overflow="fold")
    for target in targets:
        table.add_column(target, no_wrap=True)
    for name in names:
        table.add_row(Text(name), *(_cell(report, name, target) for target in targets))
    return table


def _instructions(report: Report) -> Table:
    """A row for each kernel and target. Forms that differ only in the instruction's shape are shown as one."""
    found: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for kernel in report.kernels:
        for name in kernel.instructions:
            found[kernel.name, kernel.target][_SHAPE.sub("", name)] = None
    table = Table(box=box.SIMPLE_HEAD)
    for title in ("kernel", "target", "matrix instructions"):
        table.add_column(title, overflow="fold")
    for (name, target), instructions in sorted(found.items(), key=lambda item: item[0][0]):
        table.add_row(Text(name), target, Text("\n".join(instructions)))
    return table


def _cell(report: Report, name: str, target: str) -> Text:
    kernels = [kernel for kernel in report.kernels if (kernel.name, kernel.target) == (name, target)]
    findings = [finding for finding in report.findings if (finding.kernel, finding.target) == (name, target)]
    if not kernels or kernels[0].not_applicable:
        return Text("n/a" if kernels else "-", "dim")
    sizes = [kernel.shared_memory for kernel in kernels if kernel.shared_memory is not None]
    size = f" {-(-max(sizes) // 1024)}K" if any(sizes) else ""
    for severity, style in _STYLES.items():
        if kinds := {finding.kind for finding in findings if finding.severity == severity}:
            return Text(("unknown" if severity == "warning" and "unknown" in kinds else severity) + size, style)
    return Text("ok" + size, "green")


def _describe(finding: Finding, targets: list[str]) -> Text:
    subject = f" in {finding.kernel}" if finding.kernel else ""
    where = f"{finding.file}:{finding.line}\n" if finding.file else ""
    return Text.assemble(
        (f"\n{finding.severity}", _STYLES[finding.severity]),
        (f" [{finding.kind}]{subject} on {', '.join(targets)}\n", "bold"),
        textwrap.indent(where + finding.message, "  "),
    )


def _conclusion(report: Report, counts: Counter[str]) -> str:
    totals = ", ".join(f"{counts[kind]} {kind}{'s' * (counts[kind] != 1)}" for kind in ("error", "warning"))
    passed = "No overflow was found: " if report.overflow_only else "Every kernel compiles and fits: "
    return f"{[passed, 'Found ', 'The check is incomplete. So far: '][report.exit_code]}{totals}."
