"""What compiling a kernel gives."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from anymoe.check.overflow.ir import Module, parse


@dataclass(frozen=True)
class Compiled:
    """Of a kernel that went through the front end alone, only `ir` is known."""

    ir: str  # before any pass
    gpu_ir: str = ""  # after layouts, matrix instructions and pipelines were chosen
    assembly: str = ""
    shared_memory: int = 0
    tensor_memory: int = 0
    registers: int = 0
    spilled: int = 0  # bytes a thread
    metadata: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def module(self) -> Module:
        return parse(self.ir)

    @cached_property
    def gpu_module(self) -> Module:
        return parse(self.gpu_ir)


@dataclass(frozen=True)
class Failure:
    cause: str
    skippable: bool = False  # Triton's autotuner passes over a config that fails in this way
