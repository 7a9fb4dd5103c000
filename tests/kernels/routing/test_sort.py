"""The sort against PyTorch's, and its table of tiles against a loop."""

import itertools

import pytest
import torch

from anymoe.operands import tile_height
from anymoe.ops import plain
from reference import poisoned

pytest.importorskip("triton")

from anymoe import kernels
from anymoe.kernels.routing import sort

pytestmark = pytest.mark.kernels


def assert_sorted(ids, experts, rows=None):
    with poisoned():
        got = kernels.sort(ids, experts, rows)
    expected = plain.sort(ids.cpu(), experts, rows)
    for name in ("order", "inverse", "offsets"):
        assert torch.equal(getattr(got, name).cpu(), getattr(expected, name)), name
    height, firsts, table = tile_height(len(got.order), experts), [0], []
    for expert, (start, end) in enumerate(itertools.pairwise(expected.offsets.tolist())):
        table += [number for row in range(start, end, height) for number in (expert, row, min(height, end - row))]
        firsts.append(len(table) // 3)
    assert got.tiles.tolist() == [*firsts, *table] + [0] * (len(got.tiles) - len(firsts) - len(table))


@pytest.mark.parametrize(("tokens", "experts"), [(0, 3), (1, 1), (43, 3), (400, 5), (300, 300), (1500, 130)])
@pytest.mark.parametrize("most_parts", [2, 256])
def test_uneven_groups_and_skipped_slots(device, monkeypatch, tokens, experts, most_parts):
    monkeypatch.setattr(sort, "_MOST_PARTS", most_parts)
    ids = (torch.rand(tokens, 3, device=device) ** 3 * (experts + 3)).long() - 1
    assert_sorted(ids, experts)
    assert_sorted(ids, experts, max(tokens, int(((ids >= 0) & (ids < experts)).sum())))


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [1, 128, 8192])
def test_a_million_slots_again_and_again(device, experts):
    """A missing barrier would show here."""
    for _ in range(5):
        assert_sorted(torch.randint(-1, experts + 1, (2**17 + 1, 8), device=device), experts)
