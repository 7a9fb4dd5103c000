"""Tensors that hold nothing. They follow shapes, strides and addresses, any of which may be a `Size`."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from anymoe.private.torch import make_subclass


@dataclass(eq=False)
class Buffer:
    """The memory behind a tensor and its views. In a plan it is `name`, and its address `name_at`."""

    name: str
    nbytes: Any
    misalignment: int = 0  # its address mod 16
    allocation: str | None = None  # None for an argument's


def row_major(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


class Traced(torch.Tensor):
    """Takes the views below, and any PyTorch call that works in place or has `out=`. Any other is an error."""

    shape: Any = None
    dtype: Any = None
    device: Any = None
    recording: Any
    buffer: Buffer
    code: str  # makes the real tensor from the buffer
    strides: tuple[Any, ...]
    offset: Any  # bytes

    @classmethod
    def make(cls, **fields: Any) -> "Traced":
        tensor = make_subclass(cls, torch.empty(0, device="meta"))
        vars(tensor).update(fields)
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        in_place = function.__name__.endswith("_") and not function.__name__.endswith("__")
        if not isinstance(written := args[0] if in_place else (kwargs or {}).get("out"), Traced):
            raise NotImplementedError(f"a step cannot be planned with {function}, which makes a new tensor")
        written.recording.call(function, args, kwargs or {})
        return written

    @classmethod
    def __torch_dispatch__(cls, function: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{function} got past the recording, so the plan would lack it")

    ndim: Any = property(lambda self: len(self.shape))
    itemsize: Any = property(lambda self: self.dtype.itemsize)
    mT: Any = property(lambda self: self.movedim(-1, -2))

    def __len__(self) -> int:
        return operator.index(self.shape[0])

    def stride(self, dim: Any = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def numel(self) -> Any:
        return math.prod(self.shape)

    def data_ptr(self) -> int:
        """Only mod 16, which is all that a launcher may depend on."""
        return operator.index((self.buffer.misalignment + self.offset) % 16)

    def is_contiguous(self, *_: Any, **__: Any) -> bool:
        axes = zip(self.shape, self.strides, row_major(self.shape), strict=True)
        return all(stride == needed or size == 1 for size, stride, needed in axes) or self.numel() == 0

    def new_empty(self, *size: Any, dtype: Any = None, **_: Any) -> Any:
        return self.recording.allocate(tuple(size[0]) if isinstance(size[0], tuple) else size, dtype or self.dtype)

    def new_zeros(self, *size: Any, **options: Any) -> Any:
        return self.new_empty(*size, **options).zero_()

    def contiguous(self, *_: Any, **__: Any) -> Any:
        return self if self.is_contiguous() else self.new_empty(self.shape).copy_(self)

    def _view(self, method: str, arguments: tuple[Any, ...], axes: Sequence[tuple[Any, Any]], **changes: Any) -> Any:
        code = f"{self.code}.{method}{self.recording.code(arguments)}"
        shape, strides = zip(*axes, strict=True)
        return Traced.make(**vars(self) | {"code": code, "shape": shape, "strides": strides} | changes)

    def _axes(self) -> list[tuple[Any, Any]]:
        return list(zip(self.shape, self.strides, strict=True))

    def as_strided(self, shape: Any, strides: Any) -> Any:  # type: ignore[override]
        return self._view("as_strided", (shape, strides), list(zip(shape, strides, strict=True)))

    def movedim(self, source: Any, destination: Any) -> Any:
        axes = self._axes()
        axes.insert(destination % self.ndim, axes.pop(source))
        return self._view("movedim", (source, destination), axes)

    def narrow(self, dim: Any, start: Any, length: Any) -> Any:
        axes = self._axes()
        axes[dim] = length, self.strides[dim]
        offset = self.offset + (start and start * self.strides[dim] * self.itemsize)
        return self._view("narrow", (dim, start, length), axes, offset=offset)

    def unflatten(self, dim: Any, sizes: Any) -> Any:  # type: ignore[override]
        """Into two sizes, both given."""
        axes = self._axes()
        axes[dim : dim + 1] = (sizes[0], max(sizes[1], 1) * self.strides[dim]), (sizes[1], self.strides[dim])
        return self._view("unflatten", (dim, sizes), axes)

    def flatten(self, start: Any = 0, end: Any = -1) -> Any:  # type: ignore[override]
        axes, stop = self._axes(), end % self.ndim + 1
        long = [(size, stride) for size, stride in axes[start:stop] if size != 1] or [axes[stop - 1]]
        if self.numel() and any(outer[1] != math.prod(inner) for outer, inner in itertools.pairwise(long)):
            return self.contiguous().flatten(start, end)
        axes[start:stop] = [(math.prod(self.shape[start:stop]), long[-1][1])]
        return self._view("flatten", (start, end), axes)

    def view(self, dtype: Any) -> Any:  # type: ignore[override]
        """As another dtype."""
        axes = self._axes()
        if dtype.itemsize != self.itemsize:
            outer = [(size, stride * self.itemsize // dtype.itemsize) for size, stride in axes[:-1]]
            axes = [*outer, (self.shape[-1] * self.itemsize // dtype.itemsize, 1)]
        return self._view("view", (dtype,), axes, dtype=dtype)
