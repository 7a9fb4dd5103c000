"""What ranks tell each other before any row moves. All see the same headers, so all reach the same verdict."""

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from anymoe.operands import Count
from anymoe.ops.arguments import INTEGERS
from anymoe.parallel.transport.places import Places, Stage

UNLIMITED, DEFAULT_TIMEOUT = 2**48, 300.0
_DTYPES = sorted({dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}, key=str)
_COMPLAINTS = {
    "ndim": "x has {value} dimensions, but must have 2",
    "width": "x has width {value}, but must have the exchange's, {settings.width}",
    "dtype": "x is {dtype}, but must have the exchange's dtype, {settings.dtype}",
    "device": "x, splits or an extra is on another device, but all must be on the exchange's",
    "splits_ndim": "splits has {value} dimensions, but must have 1",
    "splits_size": "splits has {value} entries, but must have one for each of the {world} ranks",
    "splits_dtype": "splits is {dtype}, but must hold integers",
    "extra_rows": "an extra has {value} rows, but must have as many as x",
    "extra_bytes": "x and its extras take {value} bytes a row, but must fit {settings.row_bytes}: raise extra_bytes",
}


@dataclass(frozen=True)
class Settings:
    """`AllToAllV`'s arguments, as all ranks gave them."""

    max_rows: int | None
    width: int
    dtype: torch.dtype
    extra_bytes: int
    timeout: float
    overflow: str = "rank {rank} would receive {rows} rows, but {limit} is {most}"  # in the caller's words

    @property
    def row_bytes(self) -> int:
        return self.width * self.dtype.itemsize + self.extra_bytes


class Header(NamedTuple):
    """One rank's side of a call. Its splits follow these fields."""

    rows: Count  # in the input
    sendable: Count  # the most rows that may leave
    receivable: Count  # and arrive
    form: Count  # a digest of the direction and of each tensor's dtype and row shape
    complaint: int  # about the arguments: 0, or a place in _COMPLAINTS counted from 1
    value: int  # what it is about; without a complaint, the exchange's place


@functools.lru_cache(1024)
def digest(*parts: object) -> int:
    """The same on every rank, which `hash` is not."""
    return zlib.crc32(repr(parts).encode()) >> 1


def row_bytes(tensor: Tensor) -> int:
    return tensor.shape[1:].numel() * tensor.itemsize


def _complain_of_x(settings: Settings, x: Tensor) -> tuple[str, int] | None:
    if x.ndim != 2:
        return "ndim", x.ndim
    if x.shape[1] != settings.width:
        return "width", x.shape[1]
    if x.dtype != settings.dtype:
        return "dtype", _DTYPES.index(x.dtype)
    return None


def _complain(
    settings: Settings, device: torch.device, world: int, tensors: Sequence[Tensor], splits: Tensor
) -> tuple[str, int] | None:
    x, *extras = tensors
    if any(tensor.device != device for tensor in (*tensors, splits)):
        return "device", 0
    if splits.shape != (world,):
        return ("splits_size", len(splits)) if splits.ndim == 1 else ("splits_ndim", splits.ndim)
    if splits.dtype not in INTEGERS:
        return "splits_dtype", _DTYPES.index(splits.dtype)
    for extra in extras:
        if extra.shape[:1] != x.shape[:1]:
            return "extra_rows", len(extra) if extra.ndim else 0
    if (needed := sum(map(row_bytes, tensors))) > settings.row_bytes:
        return "extra_bytes", needed
    return None


def make_header(
    settings: Settings,
    device: torch.device,
    world: int,
    tensors: Sequence[Tensor],
    splits: Tensor,
    rows: int | None,
    reverse: bool,
    raw: bool,
    place: int = 0,
) -> Header:
    """Bad arguments go into the header too: a rank that raised by itself would leave the others waiting."""
    found = None if raw else _complain_of_x(settings, tensors[0])
    if found := found or _complain(settings, device, world, tensors, splits):
        return Header(0, 0, 0, 0, 1 + list(_COMPLAINTS).index(found[0]), found[1])
    form = digest(reverse, raw, *[(t.dtype, t.shape[1:]) for t in tensors])
    given, capacity = len(tensors[0]), UNLIMITED if settings.max_rows is None else settings.max_rows
    room = UNLIMITED if rows is None else rows
    sendable, receivable = (min(given, capacity), room) if reverse else (given, min(room, capacity))
    return Header(given, sendable, receivable, form, 0, place)


def judge(settings: Settings, places: Places, table: list[list[int]]) -> None:
    """Raises what is wrong with a call, from each rank's header and splits. The handshake kernel tests the same."""
    fields = len(Header._fields)
    headers, splits = [Header(*row[:fields]) for row in table], [row[fields:] for row in table]
    for rank, header in enumerate(headers):
        if header.complaint:
            template, dtype = list(_COMPLAINTS.values())[header.complaint - 1], _DTYPES[header.value % len(_DTYPES)]
            text = template.format(value=header.value, dtype=dtype, settings=settings, world=len(table))
            raise ValueError(f"on rank {rank}, {text}")
    places.compare([header.value for header in headers])
    if headers[0].value % len(Stage) in (Stage.SUM, Stage.SUM_BACKWARD):
        for rank in (rank for rank, header in enumerate(headers) if header[:4] != headers[0][:4]):
            raise ValueError(different_tokens(rank))
    for rank, (header, sent) in enumerate(zip(headers, splits, strict=True)):
        if header.form != headers[0].form:
            raise ValueError(
                f"ranks 0 and {rank} are in different exchanges: all must make the same calls in the same order, "
                "forward and backward, with extras of the same dtypes and widths"
            )
        if min(sent) < 0:
            raise ValueError(f"on rank {rank}, splits is {sent}, but must not be negative")
        if sum(sent) > header.rows:
            raise ValueError(f"on rank {rank}, splits adds up to {sum(sent)} rows, but x has only {header.rows}")
        if sum(sent) > header.sendable:
            raise ValueError(f"rank {rank} would send back {sum(sent)} rows, but max_rows is {settings.max_rows}")
    for rank, (header, received) in enumerate(zip(headers, map(sum, zip(*splits, strict=True)), strict=True)):
        if received > header.receivable:
            limit = "max_rows" if header.receivable == settings.max_rows else "rows"
            raise ValueError(settings.overflow.format(rank=rank, rows=received, limit=limit, most=header.receivable))


def different_tokens(rank: int) -> str:
    return (
        f"ranks 0 and {rank} hold different tokens, but with replicated=True or split='intermediate' all ranks of the "
        "mesh must hold the same: give them one batch and one seed"
    )


def silence(ranks: Sequence[int], seconds: float) -> TimeoutError:
    """The error for ranks that do not answer."""
    names = " and ".join(f"rank {rank}" for rank in ranks)
    return TimeoutError(
        f"{names} did not answer in an exchange (timeout={seconds:g} s): look there for a crash, a hang or a skipped "
        "call, or raise the timeout, and an NCCL group's own with it"
    )
