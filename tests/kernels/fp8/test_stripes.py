"""The kernel that quantizes stripes of columns gives the bits of the plain path."""

import itertools

import pytest
import torch

from calls import laid_out
from reference import poisoned

pytest.importorskip("triton")

from anymoe import kernels
from anymoe.kernels.fp8 import quantize_chunks
from anymoe.kernels.routing.schedule import schedule
from anymoe.operands import Groups
from anymoe.ops import plain

pytestmark = pytest.mark.kernels
FP8 = torch.float8_e4m3fn


def assert_same(got, expected):
    torch.testing.assert_close(got.cpu().float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def uneven(*size, dtype):
    """Columns of unlike sizes, with one that is zero, one that holds a NaN and one whose largest value is negative."""
    x = torch.randn(size) * torch.logspace(-3, 2, size[-1])
    x[..., 0], x[..., 5, 1], x[..., 7, 2] = 0, torch.nan, -1000
    return x.to(dtype)


@pytest.mark.parametrize(("height", "width", "layout"), [(272, 80, "contiguous"), (131, 21, "padded")])
def test_a_stack(device, dtype, height, width, layout):
    b = uneven(3, height, width, dtype=dtype)
    with poisoned():
        got = kernels.quantize_stack(laid_out(b.to(device), layout), FP8)
    assert got.values.stride(1) == 1
    for pair in zip(got[:2], plain.quantize_stack(b, FP8)[:2], strict=True):
        assert_same(*pair)


@pytest.mark.parametrize(("chunk", "width"), [(128, 80), (64, 80), (32, 21)])
def test_groups_in_chunks(device, dtype, chunk, width, monkeypatch):
    monkeypatch.setattr(quantize_chunks, "stripes_pay", lambda *_: True)
    offsets = torch.tensor([0, 0, 9, 137, 137, 394, 395], dtype=torch.int32)
    x, groups = uneven(420, width, dtype=dtype), Groups(offsets.to(device))
    with poisoned():
        got = quantize_chunks.quantize_chunks(x.to(device), groups.offsets, schedule(groups, len(x), chunk), FP8)
    values, scales, _ = plain.quantize_groups(x, Groups(offsets), FP8)
    spans = itertools.pairwise(offsets.tolist())
    pieces = [piece for start, end in spans for piece in values[start:end].float().split(chunk) if len(piece)]
    padded = torch.stack([torch.nn.functional.pad(piece.T, (0, chunk - len(piece))) for piece in pieces])
    finite = ~scales.isnan().any(0)  # a column with a NaN is NaN in its padding too
    assert_same(got.values[: len(padded)].cpu().float()[:, finite], padded[:, finite])
    assert_same(got.scales, scales)
