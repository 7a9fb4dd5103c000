"""Offsets past 2^31 elements."""

import functools

import pytest
import torch

import anymoe
import reference
from anymoe.catalog.operators import OPERATORS
from anymoe.shapes import Shape
from calls import experts_call, grouped_mm_call, replace
from reference import assert_matches_reference, assert_rows_close


def far_apart(tensor, dim=0):
    """The same values, 2^30 elements apart along `dim`. On the CPU the memory between them is never touched."""
    moved = tensor.detach().movedim(dim, 0)
    view = tensor.new_empty_strided(moved.shape, (2**30, *moved[0].contiguous().stride())).copy_(moved)
    return view.movedim(0, dim).requires_grad_(tensor.requires_grad)


def check_far(call, **far):
    """The reference and the poison see only the compact tensors."""
    got = reference.results(replace(call, **far))
    for name, expected in assert_matches_reference(call).items():
        torch.testing.assert_close(got[name], expected, rtol=2e-2, atol=2e-2, msg=name)


@pytest.mark.large
@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("hidden", [64, 63], ids=["aligned", "pointers"])
def test_experts_with_strides_of_2_to_the_30(device, hidden, trains):
    call = experts_call(device, ids=[[2], [0], [2]], experts=3, hidden=hidden, trains=trains)
    x, _, _, gate_up, down = call.args
    check_far(call, x=far_apart(x), gate_up=far_apart(gate_up), down=far_apart(down))


@pytest.mark.large
@pytest.mark.parametrize(("depth", "dim"), [(64, 0), (63, 0), (3, 1)])
def test_grouped_mm_with_strides_of_2_to_the_30(device, depth, dim):
    call = grouped_mm_call(device, [1, 0, 2], depth=depth)
    check_far(call, a=far_apart(call.args[0], dim), b=far_apart(call.args[1], dim))


@pytest.mark.large
def test_route_with_a_stride_of_2_to_the_30(device):
    call = functools.partial(anymoe.route, torch.randn(3, 8, dtype=torch.bfloat16, device=device), 2)
    check_far(call, logits=far_apart(call.args[0]))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("target", ["sm_90", "gfx942"], ids=["descriptors", "pointers"])
@pytest.mark.parametrize(
    ("tokens", "sizes"),
    [
        (16_384, {"hidden": 5120, "intermediate": 2048, "experts": 128, "top_k": 1}),
        (400_000, {"hidden": 7168, "intermediate": 2816, "experts": 8, "top_k": 1}),
        (50_000, {"hidden": 7168, "intermediate": 256, "experts": 16, "top_k": 8}),
    ],
    ids=["llama4-tp4", "400000-tokens", "400000-rows"],
)
def test_real_sizes_at_the_far_end(device, tokens, sizes, target):
    """The last tokens are given to the last experts alone, so a small call must give the same results for both."""
    from anymoe.kernels.device import assume_target, current_target
    from anymoe.targets import TARGETS

    if TARGETS[target].descriptors and not current_target().descriptors:
        pytest.skip("this GPU has no descriptors")
    tail, top_k = 300, sizes["top_k"]
    call = OPERATORS["experts"].build(Shape(**sizes), tokens, torch.bfloat16, device)
    x, ids, weights, gate_up, down = call.args
    first = sizes["experts"] - top_k
    ids %= first
    ids[-tail:] = torch.arange(first, first + top_k, device=device)
    small = functools.partial(
        anymoe.experts, x[-tail:], ids[-tail:] - first, weights[-tail:], gate_up[first:], down[first:]
    )
    rough = reference.results(small, reference.experts)
    exact = reference.results(small, reference.experts, reference.widen)
    upstream = torch.randn_like(x)
    upstream[-tail:] = reference.upstream(upstream[-tail:])

    with assume_target(current_target() if TARGETS[target].descriptors else TARGETS[target]):
        y = call()
        got = [y.detach(), *torch.autograd.grad(y, [x, weights, gate_up, down], upstream)]
        with torch.no_grad():
            decoded = anymoe.experts(x[-4:], ids[-4:], weights[-4:], gate_up, down)
    for name, tensor in zip(exact, got, strict=True):
        assert_rows_close(tensor[-len(exact[name]) :], exact[name], rough[name], name, x.dtype)
    assert_rows_close(decoded, exact["output 0"][-4:], rough["output 0"][-4:], "decoding")
