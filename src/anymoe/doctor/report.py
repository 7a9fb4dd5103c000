"""What the doctor found, as data and as text."""

import dataclasses
import json
import statistics
from dataclasses import dataclass, field
from typing import Any

NOT_RUN = "not run"


@dataclass(frozen=True)
class Finding:
    severity: str  # "fault" or "warning"
    problem: str
    remedy: str


@dataclass
class Report:
    """One process's machine, and under torchrun the whole job's findings."""

    versions: dict[str, str | None] = field(default_factory=dict)
    gpus: list[dict[str, Any]] = field(default_factory=list)
    peer_access: list[list[bool]] = field(default_factory=list)
    self_test: dict[str, dict[str, str]] = field(default_factory=dict)  # by device, then by operator
    distributed: dict[str, Any] | None = None
    survey: dict[str, Any] | None = None
    findings: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(finding.severity != "fault" for finding in self.findings)

    def fault(self, problem: str, remedy: str) -> None:
        self.findings.append(Finding("fault", problem, remedy))

    def warn(self, problem: str, remedy: str) -> None:
        self.findings.append(Finding("warning", problem, remedy))

    def to_json(self) -> str:
        return json.dumps({"ok": self.ok, **dataclasses.asdict(self)}, indent=2)

    def __str__(self) -> str:
        sections = {
            "Versions": [f"{name:13} {version or 'none'}" for name, version in self.versions.items()],
            "GPUs": [
                f"{gpu['index']}: {gpu['name']}, {gpu['target']}, {gpu['memory_gib']:.0f} GiB" for gpu in self.gpus
            ] or ["none: anymoe runs its plain PyTorch path. `anymoe check` tells whether its kernels fit a GPU."],
            "Peer access, from row to column": _matrix(self.peer_access) if len(self.peer_access) > 1 else [],
            "Self-test": [line for device, results in self.self_test.items() for line in _tested(device, results)],
            "Times, ms": _times(self.survey["times"]) if self.survey else [],
            "Tiles (rows, cols, depth, warps, stages), ms": _tiles(self.survey["tiles"]) if self.survey else [],
            "Ranks": _job(self.distributed) if self.distributed else [],
        }  # fmt: skip
        blocks = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
        blocks += [f"{found.severity}: {found.problem}\n  {found.remedy}" for found in self.findings]
        faults = sum(finding.severity == "fault" for finding in self.findings)
        partly = any(NOT_RUN in results.values() for results in self.self_test.values())
        sound = "No fault found, but not every operator was tested." if partly else "No fault found."
        return "\n\n".join([*blocks, f"Found {faults} fault{'s' * (faults > 1)}." if faults else sound])


def summary(error: BaseException) -> str:
    """An exception in one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _matrix(access: list[list[bool]]) -> list[str]:
    cells = [["-" if i == j else "yes" if can else "no" for j, can in enumerate(row)] for i, row in enumerate(access)]
    rows = [["", *map(str, range(len(access)))], *([str(index), *row] for index, row in enumerate(cells))]
    return ["".join(cell.ljust(5) for cell in row).rstrip() for row in rows]


def _tested(device: str, results: dict[str, str]) -> list[str]:
    others = [f"  {name}: {result}" for name, result in results.items() if result not in ("ok", NOT_RUN)]
    return [f"{device}: {list(results.values()).count('ok')} of {len(results)} operators ok", *others]


def _times(times: dict[str, dict[str, Any]]) -> list[str]:
    lines = [
        f"{name:32}{x['ms']:9.3f}{x['pytorch_ms']:9.3f}{x['pytorch_ms'] / x['ms']:7.2f}x  {x['pytorch']}"
        for name, x in times.items()
        if "ms" in x
    ]
    return lines and [f"{'':32}{'anymoe':>9}{'PyTorch':>9}", *lines]


def _tiles(tiles: dict[str, list[dict[str, Any]]]) -> list[str]:
    """The three fastest of each kind, and the present one, which is listed first."""
    lines = []
    for kind, entries in tiles.items():
        timed = sorted((x for x in entries if x["result"] == "ok"), key=lambda x: statistics.geometric_mean(x["ms"]))
        for rank, x in enumerate(timed):
            if rank < 3 or x is entries[0]:
                figures = "".join(f"{ms:9.3f}" for ms in x["ms"])
                lines.append(f"{kind:10}{tuple(x['tile'])!s:22}{figures}{'  present' * (x is entries[0])}")
    return lines


def _job(job: dict[str, Any]) -> list[str]:
    lines = [f"{job['ranks']} on {job['machines']} machine{'s' * (job['machines'] > 1)}, over {job['backend']}"]
    if job["transport"]:
        lines.append(f"transport: {job['transport']} ({job['reason']})")
    lines += [f"{name:15} {speed:8.2f} GB/s" for name, speed in job["gb_per_s"].items()]
    return lines + [job["note"]] * bool(job["note"])
