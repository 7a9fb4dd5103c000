"""What the bytes of each format mean, in plain PyTorch. Tables of values keep this free of any device's FP8 dialect."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # bit 3 of a code is its sign


class Format(NamedTuple):
    per_byte: int  # weights
    blocks: tuple[int, ...]  # how many weights of a row may share a scale. `pack` takes the first, of both
    scale_dtypes: tuple[torch.dtype, ...]
    multiple: int  # of a row's length

    @property
    def block(self) -> int:
        return self.blocks[0]

    @property
    def scale_dtype(self) -> torch.dtype:
        return self.scale_dtypes[0]

    @property
    def planes(self) -> int:
        """How many weights an int16 word holds."""
        return 2 * self.per_byte


FORMATS = {
    "nvfp4": Format(2, (16,), (torch.uint8,), 16),
    "mxfp4": Format(2, (32,), (torch.uint8,), 32),
    "int4": Format(2, (32, 64, 128), (torch.bfloat16, torch.float16, torch.float32), 32),
    "fp8_block": Format(1, (128,), (torch.float32,), 2),
    "mxfp8": Format(1, (32,), (torch.uint8,), 32),
}


def find_format(name: str, argument: str = "format") -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"{argument} is {name!r}, but must be one of {', '.join(FORMATS)}")
    return FORMATS[name]


@functools.cache
def _table(kind: str, device: torch.device) -> Tensor:
    """The fp32 value of every byte; for four bits, [256,2] with the low nibble first."""
    byte = torch.arange(256, dtype=torch.uint8, device="cpu")
    if kind in ("e2m1", "uint4"):
        nibbles = [*E2M1, *(-value for value in E2M1)] if kind == "e2m1" else range(16)
        values = torch.tensor(nibbles, dtype=torch.float32, device="cpu")
        return values[torch.stack([byte & 15, byte >> 4], 1).long()].to(device)
    return byte.view(torch.float8_e4m3fn if kind == "e4m3" else torch.float8_e8m0fnu).float().to(device)


def _look_up(kind: str, data: Tensor) -> Tensor:
    table = _table(kind, data.device)
    return table.index_select(0, data.flatten().int()).view(*data.shape[:-1], data.shape[-1] * table[0].numel())


class Codes(NamedTuple):
    """A packed stack as operators and launchers take it. It stands for [E,N,K], or for [E,K,N] when `transposed`."""

    format: str
    codes: Tensor
    scales: Tensor
    extra: Tensor | None  # NVFP4's global scales, or INT4's zero points
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        E, N, K = *self.codes.shape[:2], self.codes.shape[2] * FORMATS[self.format].per_byte
        return (E, K, N) if self.transposed else (E, N, K)

    @property
    def block(self) -> int:
        kind, count = FORMATS[self.format], self.scales.shape[-1]
        return next(
            (block for block in kind.blocks if block * count == self.codes.shape[2] * kind.per_byte), kind.block
        )

    @property
    def mT(self) -> "Codes":
        return self._replace(transposed=not self.transposed)

    def experts(self, start: int, count: int) -> "Codes":
        codes, scales = self.codes.narrow(0, start, count), self.scales.narrow(0, start, count)
        extra = None if self.extra is None else self.extra.narrow(0, start, count)
        return Codes(self.format, codes, scales, extra, self.transposed)


Stack = Tensor | Codes


def decode(stack: Codes, dtype: torch.dtype) -> Tensor:
    """The weights: `(code - zero) * scale * global scale` in fp32, rounded once."""
    format, scales, block = stack.format, stack.scales, stack.block
    values = _look_up("uint4" if format == "int4" else "e2m1" if "fp4" in format else "e4m3", stack.codes)
    if scales.dtype == torch.uint8:
        scales = _look_up("e4m3" if format == "nvfp4" else "e8m0", scales)
    if format == "int4":
        values.unflatten(2, (scales.shape[2], block)).sub_(8 if stack.extra is None else stack.extra[..., None])
    whole = values.shape[2] // block
    values[..., : whole * block].unflatten(2, (whole, block)).mul_(scales[..., :whole, None])
    if whole < scales.shape[2]:
        values[..., whole * block :].mul_(scales[..., whole:])
    if format == "nvfp4" and stack.extra is not None:
        values.mul_(stack.extra[..., None])
    return values.to(dtype).mT if stack.transposed else values.to(dtype)
