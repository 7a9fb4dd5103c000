"""What a check found."""

import json
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong, or that could not be checked.

    Attributes:
        severity: "error", "warning" or "unchecked".
        kind: what it is about, such as "overflow" or "shared-memory". The manual lists them.
        target: the architecture, such as "sm_120".
        kernel: the kernel's name; None when it concerns the whole run.
        message: the cause, and what to do about it.
        file, line: the source line, where there is one.
        value: the amount needed, or the value reached.
        limit: the amount available.
    """

    severity: str
    kind: str
    target: str
    kernel: str | None
    message: str
    file: str | None = None
    line: int | None = None
    value: int | None = None
    limit: int | None = None


@dataclass(frozen=True)
class Kernel:
    """One compiled form of a kernel on one target. The figures are None where it did not compile."""

    name: str
    target: str
    config: str = ""
    shared_memory: int | None = None  # bytes
    tensor_memory: int | None = None  # columns
    registers: int | None = None
    overflow: str | None = None  # "safe", "overflow" or "unknown"
    not_applicable: str | None = None  # why an operator refuses this target
    instructions: tuple[str, ...] = ()  # of the matrix units, and "fma" if a dot runs without them


@dataclass
class Report:
    """The result of `anymoe.check.run`. Printing it gives the table and the findings."""

    triton_version: str
    targets: list[str]
    kernels: list[Kernel] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    overflow_only: bool = False  # nothing was compiled

    @property
    def exit_code(self) -> int:
        """2 when something could not be checked, else 1 when there is an error, else 0."""
        severities = {finding.severity for finding in self.findings}
        return 2 if "unchecked" in severities else int("error" in severities)

    @property
    def ok(self) -> bool:
        """Whether everything that was asked for was checked, and has no error."""
        return self.exit_code == 0

    def to_json(self) -> str:
        return json.dumps({"exit_code": self.exit_code, **asdict(self)}, indent=2)

    def __str__(self) -> str:
        from anymoe.check.render import as_text

        return as_text(self)
