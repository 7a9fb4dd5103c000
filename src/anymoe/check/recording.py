"""What a function launched on one target. Launches are recorded first and compiled afterwards, in parallel."""

from dataclasses import dataclass, field
from typing import Any

from anymoe.check.overflow import Buffer, Place
from anymoe.targets import Target


@dataclass(frozen=True)
class Parameter:
    """One run-time argument of a launch, as the compiled kernel receives it."""

    name: str
    type: str  # such as "i32" or "*bf16"
    value: Buffer | int | None
    irregular: int | None = None  # of a descriptor whose elements overlap or leave gaps: the bytes of its storage


@dataclass(eq=False)
class Variant:
    """A kernel with one set of argument types, constants and options: one compilation."""

    name: str
    place: Place
    config: str
    stages: dict[str, int] = field(default_factory=dict)  # its options and constants that count pipeline stages
    source: Any = None  # for the compiler
    options: dict[str, Any] = field(default_factory=dict)
    key: object = None  # equal for variants that compile to the same thing
    refusal: str | None = None  # why Triton rejected the launch before it came to compile


@dataclass(frozen=True)
class Launch:
    variant: Variant
    grid: tuple[int, ...] | None = None  # None for a kernel that was compiled but not launched
    parameters: tuple[Parameter, ...] = ()


@dataclass(frozen=True)
class Settings:
    """What the caller asked for."""

    timeout: float
    overflow_only: bool = False
    values: dict[Place, int | list[int]] = field(default_factory=dict)  # what the host reads, by the end of a path


@dataclass
class Recording:
    target: Target
    settings: Settings
    # An autotuned call gives a launch for each config, of which one has to fit. Any other call gives one.
    calls: dict[tuple[Launch, ...], None] = field(default_factory=dict)
    host_reads: dict[Place, None] = field(default_factory=dict)
    answered: set[Place] = field(default_factory=set)  # the given values that were read
    guessed: set[Launch] = field(default_factory=set)  # launches that follow from a value that was invented for one
    origins: dict[str, str] = field(default_factory=dict)  # temporary source files, and the files they stand for

    def add(self, *launches: Launch) -> None:
        if launches:
            self.calls[tuple(dict.fromkeys(launches))] = None


# The function under check notes here each operator that refuses the target by design, and why.
refusals: dict[str, str] = {}
