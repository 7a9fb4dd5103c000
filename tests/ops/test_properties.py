"""Generated shapes, strides and routing. The examples are the same in every run."""

import functools

import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import anymoe
from calls import LAYOUTS, experts_call, grouped_mm_call, with_layouts
from reference import assert_matches_reference

SEEDED = settings(max_examples=12, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
WIDTHS = st.one_of(st.integers(1, 70), st.sampled_from([16, 24, 64, 136]))


def check(data, call):
    assert_matches_reference(with_layouts(call, lambda: data.draw(st.sampled_from(LAYOUTS + ["contiguous"] * 4))))


@SEEDED
@given(data=st.data(), hidden=WIDTHS, intermediate=WIDTHS, experts=st.integers(1, 5), flags=st.integers(0, 31))
def test_experts(device, data, hidden, intermediate, experts, flags):
    top_k = data.draw(st.integers(1, experts))
    choices = st.lists(st.integers(-1, experts), min_size=top_k, max_size=top_k)
    ids = data.draw(st.lists(choices, min_size=1, max_size=30))
    names = ("trains", "biased", "transposed", "interleaved", "weight_input")
    options = {name: bool(flags >> bit & 1) for bit, name in enumerate(names)}
    sizes = {"hidden": hidden, "intermediate": intermediate, "experts": experts}
    check(data, experts_call(device, torch.float32, ids=ids, **sizes, **options))


@SEEDED
@given(data=st.data(), sizes=st.lists(st.integers(0, 150), min_size=1, max_size=4), depth=WIDTHS, cols=WIDTHS)
def test_grouped_mm(device, data, sizes, depth, cols):
    rows = sum(sizes) + data.draw(st.integers(0, 9))
    check(data, grouped_mm_call(device, sizes, torch.float16, rows=rows, depth=depth, cols=cols))


@SEEDED
@given(data=st.data(), groups=st.integers(1, 5), size=st.integers(2, 9), score=st.sampled_from(["softmax", "sigmoid"]))
def test_route(device, data, groups, size, score):
    top_groups = data.draw(st.integers(1, groups))
    top_k = data.draw(st.integers(1, top_groups * size))
    logits = torch.randn(data.draw(st.integers(1, 40)), groups * size, device=device, requires_grad=True)
    check(data, functools.partial(anymoe.route, logits, top_k, score=score, groups=groups, top_groups=top_groups))
