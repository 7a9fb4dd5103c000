"""A weight as it lies in safetensors files: checked by its headers, and read one matrix at a time."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from anymoe.formats import Packed, pack
from anymoe.models.checkpoint.schemes import Scheme

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}  # that a model may have
FLOATS = (*DTYPES, "F64")
_NARROW = ("U8", "I8", "F4", "F8")  # how the names of dtypes begin that mean nothing without a scale


class Entry(NamedTuple):
    """One tensor of a file."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    path: str
    file: Any  # None where only the header is known

    @property
    def narrow(self) -> bool:
        return self.dtype.startswith(_NARROW)

    def read(self, expert: int | None = None) -> Tensor:
        """Nothing stays mapped, since a mapped page that was read counts as the process's memory."""
        if expert is None:
            return self.file.get_tensor(self.key)
        with safe_open(self.path, "pt") as file:  # without a map, a slice costs as much as the whole
            return file.get_slice(self.key)[expert].clone()

    def expect(self, dtypes: Sequence[str], *shapes: tuple[int, ...]) -> None:
        if self.shape not in shapes:
            fault = f"shape: {self.key} is {list(self.shape)} and must be {list(shapes[0])}"
        elif self.dtype not in dtypes:
            fault = f"type: {self.key} is {self.dtype} and must be {' or '.join(dtypes)}"
        else:
            return
        raise ValueError(f"has weights of the wrong {fault} (see {os.path.basename(self.path)})")


class Storage(NamedTuple):
    """What the matrices of one `Packed` must have in common. Only INT4 has a choice of more than the format."""

    format: str
    group: int | None = None
    scale_dtype: torch.dtype | None = None
    zeros: bool = False

    def blank(self, E: int, N: int, K: int) -> Packed:
        """On the meta device."""
        if not self.group:
            return pack(torch.empty(E, N, K, device="meta"), self.format)
        codes = torch.empty(E, N, K // 2, dtype=torch.uint8, device="meta")
        scales = codes.new_empty(E, N, K // self.group, dtype=self.scale_dtype)
        return Packed(self.format, codes, scales, zeros=codes.new_empty(scales.shape) if self.zeros else None)


@dataclass
class Weight:
    """The tensors of one weight, [N,K] or [E,N,K], under the name that it would have unquantized.

    This class is for plain weights, and `layouts.py` has one for each way to store a quantized one.
    """

    name: str
    scheme: Scheme | None
    entries: dict[str, Entry] = field(default_factory=dict)  # by what their keys add to the name
    flipped: bool = False  # stored as [...,K,N]

    @property
    def quantized(self) -> bool:
        return self.entries.keys() != {""} or self.entries[""].narrow

    @property
    def codes_suffix(self) -> str:
        return ""

    @property
    def codes(self) -> Entry:
        """Or the values, if it is not quantized."""
        return self._entry(self.codes_suffix)

    @property
    def shape(self) -> tuple[int, ...]:
        """What the codes stand for, unless they are flipped."""
        return self.codes.shape

    @property
    def storage(self) -> Storage | None:
        """How `read` packs it, once it has passed `check`."""
        return None

    def check(self, shape: Sequence[int]) -> None:
        """Refuse tensors that are missing, or that do not stand for a weight of this shape."""
        if self.quantized:
            raise ValueError(f"has quantized weights that its config does not declare: {self.name}")
        self.codes.expect(FLOATS, self._stored(*shape))

    def read(self, expert: int | None = None) -> Tensor | Packed:
        """One matrix as [1,N,K], on the CPU. `expert` chooses it from a stack."""
        try:
            return self._read(expert)
        except ValueError as error:
            raise ValueError(f"{self.name} in {self.codes.path} cannot be used: {error}") from error

    def decode(self) -> Tensor:
        """The whole weight in fp32."""
        if not self.quantized:
            return self.codes.read().float()
        experts = range(self.shape[0]) if len(self.shape) == 3 else [None]
        return torch.cat([dense(self.read(expert), torch.float32) for expert in experts]).view(self.shape)

    def _read(self, expert: int | None) -> Tensor | Packed:
        return self._matrix(self.codes, expert)

    def _matrix(self, entry: Entry, expert: int | None) -> Tensor:
        matrix = entry.read(expert)[None]
        return matrix.mT if self.flipped else matrix

    def _stored(self, *shape: int) -> tuple[int, ...]:
        return (*shape[:-2], shape[-1], shape[-2]) if self.flipped else shape

    def _entry(self, suffix: str) -> Entry:
        if suffix not in self.entries:
            key = (self.name.removesuffix(".weight") if suffix.startswith(".") else self.name) + suffix
            raise ValueError(f"lacks {key}, which {next(iter(self.entries.values())).key} needs")
        return self.entries[suffix]


def dense(weight: Tensor | Packed, dtype: torch.dtype) -> Tensor:
    return weight.unpack(dtype) if isinstance(weight, Packed) else weight.to(dtype)
