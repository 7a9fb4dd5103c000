"""Weights as they lie in safetensors files: checked by their headers, and read one matrix at a time."""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from anymoe.formats import Packed
from anymoe.formats.codes import FORMATS
from anymoe.limits import open_safetensors
from anymoe.models.checkpoint.schemes import Scheme

_FLOATS = ("BF16", "F16", "F32", "F64")
_NARROW = ("U8", "I8", "F4", "F8")  # how the names of dtypes begin that mean nothing without a scale
_SCALES = {"nvfp4": ("F8_E4M3",), "mxfp4": ("U8", "F8_E8M0"), "fp8_block": (*_FLOATS, "F8_E8M0", "U8")}


class Entry(NamedTuple):
    """One tensor of a file."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    path: str
    file: Any

    def read(self, expert: int | None = None) -> Tensor:
        """Nothing stays mapped, since a mapped page that was read counts as the process's memory."""
        if expert is None:
            return self.file.get_tensor(self.key)
        with safe_open(self.path, "pt") as file:  # without a map, a slice costs as much as the whole
            return file.get_slice(self.key)[expert].clone()


@dataclass
class Weight:
    """The tensors of one weight, [N,K] or [E,N,K], under the name that it would have unquantized."""

    name: str
    scheme: Scheme | None
    entries: dict[str, Entry] = field(default_factory=dict)  # by what their keys add to the name
    flipped: bool = False  # stored as [...,K,N]

    @property
    def quantized(self) -> bool:
        return self.entries.keys() != {""} or self.entries[""].dtype.startswith(_NARROW)

    @property
    def codes(self) -> Entry:
        """Or the values, if it is not quantized."""
        return self._entry(self.scheme.codes if self.scheme and self.quantized else "")

    @property
    def shape(self) -> tuple[int, ...]:
        """What the codes stand for, unless they are flipped."""
        shape = self.codes.shape
        if not (self.scheme and self.quantized and shape):
            return shape
        if self.scheme.format == "mxfp4" and len(shape) > 1:
            shape = (*shape[:-2], shape[-2] * shape[-1])
        return (*shape[:-1], shape[-1] * FORMATS[self.scheme.format].per_byte)

    def check(self, shape: Sequence[int]) -> None:
        """Refuse tensors that are missing, or that do not stand for a weight of this shape."""
        if not self.quantized:
            return self._expect(self.codes, _FLOATS, self._stored(*shape))
        if not (scheme := self.scheme):
            raise ValueError(f"has quantized weights that its config does not declare: {self.name}")
        kind = FORMATS[scheme.format]
        if len(shape) not in (2, 3) or shape[-1] % kind.multiple:
            raise ValueError(f"has {self.name} in {scheme.format}, which cannot hold a weight of {list(shape)}")
        *lead, N, K = shape
        blocks = -(-K // kind.block)
        codes = (*lead, N, blocks, 16) if scheme.format == "mxfp4" else self._stored(*lead, N, K // kind.per_byte)
        self._expect(self.codes, ("U8",) if kind.per_byte == 2 else ("F8_E4M3",), codes)
        rows = -(-N // 128) if scheme.format == "fp8_block" else N
        self._expect(self._entry(scheme.scales), _SCALES[scheme.format], self._stored(*lead, rows, blocks))
        if scheme.global_scale:
            self._expect(self._entry(scheme.global_scale), _FLOATS, (), (1,), tuple(lead))

    def read(self, expert: int | None = None) -> Tensor | Packed:
        """One matrix as [1,N,K], on the CPU. `expert` chooses it from a stack."""
        codes = self._matrix(self.codes, expert)
        if not (self.quantized and (scheme := self.scheme)):
            return codes
        codes, scales = codes.view(torch.uint8).flatten(2), self._matrix(self._entry(scheme.scales), expert)
        if scheme.format == "fp8_block":
            scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
            scales = scales.repeat_interleave(128, 1)[:, : codes.shape[1]]
        else:
            scales = scales.view(torch.uint8)
        global_scales = None
        if scheme.global_scale:
            values = self._entry(scheme.global_scale).read().float().flatten()
            value = values[expert if len(values) > 1 else 0]
            global_scales = (1 / value if scheme.divides else value).expand(codes.shape[:2])
        try:
            return Packed(scheme.format, codes, scales, global_scales)
        except ValueError as error:
            raise ValueError(f"{self.name} in {self.codes.path} cannot be used: {error}") from error

    def decode(self) -> Tensor:
        """The whole weight in fp32."""
        if not self.quantized:
            return self.codes.read().float()
        experts = range(self.shape[0]) if len(self.shape) == 3 else [None]
        return torch.cat([dense(self.read(expert), torch.float32) for expert in experts]).view(self.shape)

    def _matrix(self, entry: Entry, expert: int | None) -> Tensor:
        matrix = entry.read(expert)[None]
        return matrix.mT if self.flipped else matrix

    def _stored(self, *shape: int) -> tuple[int, ...]:
        return (*shape[:-2], shape[-1], shape[-2]) if self.flipped else shape

    def _entry(self, suffix: str) -> Entry:
        if suffix not in self.entries:
            raise ValueError(f"lacks {self.name}{suffix}, which {next(iter(self.entries.values())).key} needs")
        return self.entries[suffix]

    @staticmethod
    def _expect(entry: Entry, dtypes: Sequence[str], *shapes: tuple[int, ...]) -> None:
        see = f"(see {os.path.basename(entry.path)})"
        if entry.shape not in shapes:
            got, needed = list(entry.shape), list(shapes[0])
            raise ValueError(f"has weights of the wrong shape: {entry.key} is {got} and must be {needed} {see}")
        if entry.dtype not in dtypes:
            types = " or ".join(dtypes)
            raise ValueError(f"has weights of the wrong type: {entry.key} is {entry.dtype} and must be {types} {see}")


def dense(weight: Tensor | Packed, dtype: torch.dtype) -> Tensor:
    return weight.unpack(dtype) if isinstance(weight, Packed) else weight.to(dtype)


@functools.cache
def _parts_pattern(scheme: Scheme) -> re.Pattern[str]:
    """A stack's name has no ".weight", so modelopt puts "_weight" before its suffixes."""
    suffixes = "|".join(filter(None, (scheme.codes, scheme.scales, scheme.global_scale)))
    return re.compile(rf"(.*?(?:weight|_proj))(?:_weight)?({suffixes})")


def _list_tensors(path: str) -> Iterator[Entry]:
    if path.endswith(".safetensors"):
        file = open_safetensors(path)
        for key in file.keys():  # noqa: SIM118
            header = file.get_slice(key)
            yield Entry(key, header.get_dtype(), tuple(header.get_shape()), path, file)
        return
    try:  # only the shapes: transformers reads a pickle's values
        tensors = torch.load(path, map_location="meta", weights_only=True)
        yield from (Entry(key, "", tuple(tensor.shape), path, None) for key, tensor in tensors.items())
    except Exception as error:
        raise OSError(f"{path} is damaged, or holds more than tensors: {error}") from error


def list_weights(paths: Iterable[str], scheme: Scheme | None, index: dict[str, str] | None = None) -> list[Weight]:
    """Everything in the files, from their headers alone. The files stay open while the weights live.

    Of a tensor that is in several files, the last counts, as it does for transformers. `index` must agree.
    """
    weights: dict[str, Weight] = {}
    repeated = {}
    for entry in chain.from_iterable(map(_list_tensors, paths)):
        part = _parts_pattern(scheme).fullmatch(entry.key) if scheme else None
        name, suffix = part.groups() if part else (entry.key, "")
        if suffix in (entries := weights.setdefault(name, Weight(name, scheme)).entries):
            repeated[entry.key] = entry.path
        entries[suffix] = entry
    for key, path in repeated.items():
        if index and index.get(key, path) != path:
            raise OSError(f"{path} holds a second {key}, but the index says that it is in {index[key]}")
    return list(weights.values())
