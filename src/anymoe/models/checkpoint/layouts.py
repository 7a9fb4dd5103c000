"""The makers' ways to store a quantized weight. `identify` tells them apart by the weight's own tensors."""

import math
import os
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from anymoe.formats import Packed
from anymoe.formats.codes import FORMATS
from anymoe.models.checkpoint.schemes import ADVICE, Block, Scheme
from anymoe.models.checkpoint.weight import DTYPES, FLOATS, Entry, Storage, Weight

# What a key adds to its weight's name. One that begins with a dot takes the place of ".weight".
_CODES, _SCALES = ("_packed", "_blocks", ""), ("_scale", "_scale_inv", "_scales", ".scale")
SUFFIXES = (*_CODES[:2], *_SCALES[:3], "_scale_2", "_global_scale", "_zero_point", "_g_idx", "_shape")
QWEIGHT_SUFFIXES = (".qweight", ".qzeros", ".scales", ".g_idx")
_E8M0 = ("U8", "F8_E8M0")
_WHOLE = 1 << 30  # the side of a block that takes in all rows or columns


def identify(name: str, scheme: Scheme | None, entries: dict[str, Entry]) -> Weight:
    """Where tensors are missing or wrong it takes the nearest layout, whose `check` names them."""
    if not ((plain := Weight(name, scheme, entries)).quantized and scheme):
        return plain
    codes, scales = (
        next((entries[suffix].dtype for suffix in suffixes if suffix in entries), None)
        for suffixes in (_CODES, _SCALES)
    )
    kind: type[Weight] = _Fp8
    if not entries.keys().isdisjoint(QWEIGHT_SUFFIXES):
        kind = _Awq if scheme.method == "awq" else _Gptq
    elif codes == "I32" or (not codes and "_shape" in entries):
        kind = _Int4
    elif "_scale_2" in entries or "_global_scale" in entries or (codes == "U8" and scales == "F8_E4M3"):
        kind = _Nvfp4
    elif codes in ("U8", "I8") or "_scales" in entries:
        kind = _Mxfp4
    return kind(name, scheme, entries)


class _Quantized(Weight):
    scheme: Scheme
    format: str
    per_element: int  # weights in an element of the codes
    others: tuple[str, ...] = ()  # the suffixes that it may have beside those of its codes and scales

    @property
    def codes_suffix(self) -> str:
        """The one that it has, or else the one that its maker would use."""
        usual = {"mxfp4": "_blocks", "compressed-tensors": "_packed" * (self.per_element > 1)}
        return next((suffix for suffix in _CODES if suffix in self.entries), usual.get(self.scheme.method, ""))

    @property
    def scales_suffix(self) -> str:
        usual = {"mxfp4": "_scales", "fp8": "_scale_inv", "mxfp8": "_scale_inv"}.get(self.scheme.method, "_scale")
        return next((suffix for suffix in _SCALES if suffix in self.entries), usual)

    @property
    def scales(self) -> Entry:
        return self._entry(self.scales_suffix)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.codes.shape
        if "_blocks" in self.entries and len(shape) > 1:
            shape = (*shape[:-2], shape[-2] * shape[-1])
        return (*shape[:-1], shape[-1] * self.per_element) if shape else shape

    @property
    def storage(self) -> Storage:
        return Storage(self.format)

    def check(self, shape: Sequence[int]) -> None:
        if len(shape) not in (2, 3) or shape[-1] % FORMATS[self.format].multiple:
            raise ValueError(f"has {self.name} in {self.format}, which cannot hold a weight of {list(shape)}")
        self._check(tuple(shape[:-2]), *shape[-2:])
        for suffix in self.entries.keys() - {self.codes_suffix, self.scales_suffix, "_shape", *self.others}:
            key, file = self.entries[suffix].key, os.path.basename(self.entries[suffix].path)
            raise ValueError(f"has {key}, which anymoe cannot apply to {self.format} weights (see {file}): {ADVICE}")

    def _check(self, lead: tuple[int, ...], N: int, K: int) -> None:
        raise NotImplementedError

    def _sides(self) -> tuple[int, int]:
        """N and K."""
        rows, columns = self._stored(*self.codes.shape)[-2:]
        return rows, columns * self.per_element

    def _block(self, blocks: Iterable[Block]) -> Block:
        """The first that gives the scales their shape, or else the first, for `check` to name."""
        blocks, (N, K), grid = list(blocks), self._sides(), self.scales.shape[-2:]
        return next((b for b in blocks if grid == self._stored(-(-N // b[0]), -(-K // b[1]))), blocks[0])


def _spread(grid: Tensor, block: Block, N: int, K: int, group: int) -> Tensor:
    """From one value for each block to one for each row's `group` columns."""
    rows, columns = torch.arange(N, device="cpu") // block[0], torch.arange(0, K, group, device="cpu") // block[1]
    return grid.index_select(2, columns).index_select(1, rows)


class _Mxfp4(_Quantized):
    format, per_element = "mxfp4", 2

    def _check(self, lead: tuple[int, ...], N: int, K: int) -> None:
        blocked = "_blocks" in self.entries
        self.codes.expect(("U8", "I8"), (*lead, N, K // 32, 16) if blocked else self._stored(*lead, N, K // 2))
        self.scales.expect(_E8M0, self._stored(*lead, N, K // 32))

    def _read(self, expert: int | None) -> Packed:
        codes, scales = (self._matrix(entry, expert).view(torch.uint8) for entry in (self.codes, self.scales))
        return Packed(self.format, codes.flatten(2), scales)


class _Nvfp4(_Quantized):
    format, per_element = "nvfp4", 2

    @property
    def others(self) -> tuple[str, ...]:  # type: ignore[override]
        """The global scale: compressed-tensors' divides, and modelopt's multiplies."""
        return ("_global_scale" if self.codes_suffix == "_packed" else "_scale_2",)

    def _check(self, lead: tuple[int, ...], N: int, K: int) -> None:
        self.codes.expect(("U8",), self._stored(*lead, N, K // 2))
        self.scales.expect(("F8_E4M3",), self._stored(*lead, N, K // 16))
        self._entry(*self.others).expect(FLOATS, (), (1,), lead)

    def _read(self, expert: int | None) -> Packed:
        codes, scales = (self._matrix(entry, expert).view(torch.uint8) for entry in (self.codes, self.scales))
        values = self._entry(*self.others).read().double().flatten()
        value = values[expert if len(values) > 1 else 0]
        value = 1 / value if "_global_scale" in self.others else value
        return Packed(self.format, codes, scales, value.float().expand(codes.shape[:2]))


class _Fp8(_Quantized):
    """With a scale for each block, row or matrix. Narrow blocks with E8M0 scales are MXFP8."""

    format, per_element = "fp8_block", 1

    @property
    def storage(self) -> Storage:
        return Storage("mxfp8" if self._fp8_block()[1] % 128 else "fp8_block")

    @property
    def _short(self) -> bool:
        """Whether the scales leave out the dimensions that they do not vary along."""
        return len(self.scales.shape) < len(self.codes.shape)

    def _fp8_block(self) -> Block:
        if self._short:
            return (1 if self.scales.shape == self.codes.shape[:-1] else _WHOLE), _WHOLE
        narrow = self.scales.dtype in _E8M0 and self._sides()[1] % 32 == 0
        blocks = (*self.scheme.blocks, (1, 32), (128, 128), (1, 128), (1, _WHOLE), (_WHOLE, _WHOLE))
        return self._block(block for block in blocks if narrow or block[1] % 128 == 0)

    def _check(self, lead: tuple[int, ...], N: int, K: int) -> None:
        self.codes.expect(("F8_E4M3",), self._stored(*lead, N, K))
        rows, columns = self._fp8_block()
        grid = self._stored(*lead, -(-N // rows), -(-K // columns))
        self.scales.expect((*FLOATS, *_E8M0), grid, (), (1,), lead, *[(*lead, N)] * (not self.flipped))

    def _read(self, expert: int | None) -> Packed:
        codes, format = self._matrix(self.codes, expert).view(torch.uint8), self.storage.format
        if self._short:
            scales = self.scales.read()
            scales = (scales if expert is None or scales.numel() == 1 else scales[expert]).reshape(1, -1, 1)
        else:
            scales = self._matrix(self.scales, expert)
        if self.scales.dtype in _E8M0:
            scales = scales.view(torch.uint8 if format == "mxfp8" else torch.float8_e8m0fnu)
        scales = scales if format == "mxfp8" else scales.float()
        return Packed(format, codes, _spread(scales, self._fp8_block(), *self._sides(), FORMATS[format].block))


def _bytes(words: Tensor) -> Tensor:
    """`contiguous` would leave any stride in a dimension of one, which `view` refuses."""
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _nibbles(words: Tensor) -> Tensor:
    """Each int32 of the last dimension as its eight fields, the lowest first."""
    pairs = _bytes(words)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


class _Int4(_Quantized):
    """compressed-tensors': codes [N,K/8], scales [N,K/G] and zero points [N/8,K/G]."""

    format, per_element = "int4", 8
    others = ("_zero_point", "_g_idx")

    @property
    def storage(self) -> Storage:
        group = math.gcd(self._group(), self._sides()[1], 128)
        zeros = self.others[0] in self.entries and not self.scheme.symmetric
        return Storage(self.format, group, DTYPES[self.scales.dtype], zeros)

    def _group(self) -> int:
        named = (block for block in self.scheme.blocks if block[0] == 1)
        return self._block((*named, (1, _WHOLE), (1, 128), (1, 64), (1, 32)))[1]

    def _check(self, lead: tuple[int, ...], N: int, K: int) -> None:
        self.codes.expect(("I32",), self._codes_shape(lead, N, K))
        groups = -(-K // self._group())
        self.scales.expect(tuple(DTYPES), self._stored(*lead, N, groups))
        if self.others[0] in self.entries or self.scheme.symmetric is False:
            self._entry(self.others[0]).expect(("I32",), self._stored(*lead, -(-N // 8), groups))
        if places := self.entries.get(self.others[1]):
            places.expect(("I32", "I64"), (K,))

    def _codes_shape(self, lead: tuple[int, ...], N: int, K: int) -> tuple[int, ...]:
        return self._stored(*lead, N, K // 8)

    def _read(self, expert: int | None) -> Packed:
        (N, K), group, storage = self._sides(), self._group(), self.storage
        assert storage.group
        if (places := self.entries.get(self.others[1])) and (
            places.read() != torch.arange(K, device="cpu") // group
        ).any():
            raise ValueError(f"{places.key} puts columns that lie apart in one group: {ADVICE}")
        zeros = None
        if entry := self.entries.get(self.others[0]):
            zeros = self._zeros(self._matrix(entry, expert).mT)[..., :N].mT
            if self.scheme.symmetric and (zeros != 8).any():
                raise ValueError(f"{entry.key} holds zero points other than 8, but the config says it is symmetric")
            zeros = _spread(zeros, (1, group), N, K, storage.group) if storage.zeros else None
        scales = _spread(self._matrix(self.scales, expert), (1, group), N, K, storage.group)
        return Packed(self.format, self._codes(expert), scales, zeros=zeros)

    def _codes(self, expert: int | None) -> Tensor:
        return _bytes(self._matrix(self.codes, expert))

    def _zeros(self, words: Tensor) -> Tensor:
        """From [1,K/G,N/8] to [1,K/G,N]."""
        return _nibbles(words)


class _Gptq(_Int4):
    """The transposes of compressed-tensors' tensors. The first version stores each zero point less one."""

    codes_suffix, scales_suffix, others = ".qweight", ".scales", (".qzeros", ".g_idx")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._sides() if len(self.codes.shape) == 2 else ()

    def _check(self, lead: tuple[int, ...], N: int, K: int) -> None:
        if lead or self.flipped:
            raise ValueError(f"has {self.codes.key}, but {self.scheme.method} can hold only an nn.Linear's weight")
        if self.scheme.method != "awq":
            self._entry(".qzeros")
        super()._check(lead, N, K)

    def _stored(self, *shape: int) -> tuple[int, ...]:
        return shape[::-1]

    def _matrix(self, entry: Entry, expert: int | None) -> Tensor:
        return entry.read()[None].mT

    def _zeros(self, words: Tensor) -> Tensor:
        return _nibbles(words) + (self.scheme.method == "gptq")


class _Awq(_Gptq):
    """Codes [K,N/8], whose words hold the even rows first. So do those of the zero points."""

    def _sides(self) -> tuple[int, int]:
        K, words = self.codes.shape
        return 8 * words, K

    def _codes_shape(self, lead: tuple[int, ...], N: int, K: int) -> tuple[int, ...]:
        if N % 8:
            raise ValueError(f"has {self.codes.key}, but awq cannot hold a weight of {[N, K]}")
        return K, N // 8

    def _codes(self, expert: int | None) -> Tensor:
        codes = self._zeros(self.codes.read()[None])
        return (codes[:, ::2] | codes[:, 1::2] << 4).mT

    def _zeros(self, words: Tensor) -> Tensor:
        return _nibbles(words).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)
