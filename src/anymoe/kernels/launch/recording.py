"""What a step does, as lines of Python, and the guards under which it would do the same again."""

import copy
import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch

from anymoe.kernels.launch.compiling import Pointer, Variant
from anymoe.kernels.launch.sizes import Guards, Size, code_of, value_of
from anymoe.kernels.launch.tensors import Buffer, Traced, row_major
from anymoe.private.triton import parameters

_T = TypeVar("_T")
RECORDING: ContextVar["Recording | None"] = ContextVar("recording", default=None)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """`kernel[grid](*arguments, **options)`, now or whenever the plan runs."""
    if recording := RECORDING.get():
        recording.launch(kernel, grid, arguments, options)
    else:
        kernel[grid](*arguments, **options)


def setting(read: Callable[[], _T]) -> _T:
    """`read()`, for something outside a step's arguments that may change. A plan holds while it stays the same."""
    value = read()
    if recording := RECORDING.get():
        recording.guards[f"{recording.constant(read)}() == {recording.code(value)}"] = None
    return value


def compile_ahead(step: Callable[[], object]) -> None:
    """While planning, has the kernels of a step that is likely to follow compiled beside this one's. None is run."""
    if recording := RECORDING.get():
        lines, guards = len(recording.lines), dict(recording.guards)
        step()
        del recording.lines[lines:]
        recording.guards.clear()
        recording.guards.update(guards)


class Line(NamedTuple):
    code: str
    buffers: list[Buffer]
    variant: Variant | None = None


class _Rebased:
    """A descriptor at another address. Its class has all other fields of a real one, which grow with the releases."""

    def __init__(self, address: int, shape: list[int], strides: list[int]) -> None:
        self.address, self.shape, self.strides = address, shape, strides

    base = property(lambda self: self)

    def data_ptr(self) -> int:
        return self.address


class Recording:
    """`ranged` says that the back end compiles differently for memory under 2 GiB, as AMD's does."""

    def __init__(self, device: torch.device, ranged: bool) -> None:
        self.device, self.ranged = device, ranged
        self.guards: Guards = {}
        self.lines: list[Line] = []
        self.variants: list[Variant] = []
        self.constants: dict[int, Any] = {}
        self._buffers = 0
        self._used: list[Buffer] = []  # by the line that is being written

    def constant(self, value: Any) -> str:
        self.constants[id(value)] = value
        return f"c{list(self.constants).index(id(value))}"

    def code(self, value: Any) -> str:
        """An expression for the value."""
        if isinstance(value, Traced):
            self._used.append(value.buffer)
            return value.code
        if isinstance(value, tuple):
            return f"({''.join(f'{self.code(part)}, ' for part in value)})"
        return code_of(value) if value is None or type(value) in (bool, int, str, Size) else self.constant(value)

    def write(self, code: str, variant: Variant | None = None) -> None:
        self.lines.append(Line(code, self._used, variant))
        self._used = []

    def tensor(self, buffer: Buffer, shape: tuple[Any, ...], strides: tuple[Any, ...], dtype: torch.dtype) -> Traced:
        fields = {"buffer": buffer, "code": buffer.name, "shape": shape, "strides": strides, "offset": 0}
        return Traced.make(recording=self, dtype=dtype, device=self.device, **fields)

    def allocate(self, shape: tuple[Any, ...], dtype: torch.dtype) -> Traced:
        self._buffers += 1
        strides = row_major(shape)
        allocation = f"empty{self.code((shape, strides, dtype))}"
        buffer = Buffer(f"b{self._buffers}", math.prod(shape) * dtype.itemsize, 0, allocation)
        return self.tensor(buffer, shape, strides, dtype)

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        keywords = [f"{name}={self.code(value)}" for name, value in kwargs.items()]
        self.write(f"{self.constant(function)}({', '.join([*map(self.code, args), *keywords])})")

    def launch(self, kernel: Any, grid: tuple[Any, ...], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        codes, samples = [], []
        for argument, (constexpr, specialized) in zip(arguments, parameters(kernel), strict=True):
            if constexpr:
                argument = operator.index(argument) if isinstance(argument, Size) else argument
            code, sample = ("None", argument) if constexpr else self._argument(argument, specialized)
            codes.append(self.constant(argument) if constexpr and isinstance(argument, tuple) else code)
            samples.append(sample)
        variant = Variant(f"{kernel.__name__}_{len(self.variants)}", kernel, tuple(samples), options)
        self.variants.append(variant)
        x, y, z = map(code_of, (*grid, 1, 1)[:3])
        self.write(f"{variant.name}({x}, {y}, {z}, stream, *{variant.name}_fixed, {', '.join(codes)})", variant)

    def _argument(self, value: Any, specialized: bool = True) -> tuple[str, Any]:
        """Its code in a launch, and a sample for Triton to compile by. Guards hold all that Triton sees in that."""
        if isinstance(value, tuple):
            codes, samples = zip(*map(self._argument, value), strict=True)
            return f"({', '.join(codes)},)", samples
        if isinstance(value, Traced):
            self._used.append(value.buffer)
            small = self.ranged and value.buffer.nbytes < 2**31
            offset = "" if code_of(value.offset) == "0" else f" + {code_of(value.offset)}"
            return f"{value.buffer.name}_at{offset}", Pointer(value.dtype, value.data_ptr(), small)
        if hasattr(value, "block_shape"):
            address, base = self._argument(value.base)
            fields = {name: field for name, field in vars(value).items() if name not in ("base", "shape", "strides")}
            shape, strides = (", ".join(map(code_of, sizes)) for sizes in (value.shape, value.strides))
            sample = copy.copy(value)
            sample.base, sample.shape, sample.strides = (
                base,
                *([*map(value_of, s)] for s in (value.shape, value.strides)),
            )
            return (
                f"{self.constant(type('Descriptor', (_Rebased,), fields))}({address}, [{shape}], [{strides}])",
                sample,
            )
        if isinstance(value, Size) and type(value.value) is int:
            _ = -(2**31) <= value < 2**31, specialized and (value == 1 or value % 16 == 0)
        return self.code(value), value_of(value)
