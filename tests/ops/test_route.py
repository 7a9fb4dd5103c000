import functools

import pytest
import torch

import anymoe
from reference import assert_matches_reference

SETTINGS = {
    "softmax": (64, 6, {}),
    "scaled sigmoid": (60, 4, {"score": "sigmoid", "scale": 2.5}),
    "all experts": (5, 5, {"renormalize": True}),
    "one expert": (1, 1, {"score": "sigmoid"}),
    "deepseek-v2": (160, 6, {"groups": 8, "top_groups": 3, "group_score": "max", "scale": 16.0}),
    "deepseek-v3": (256, 8, {"score": "sigmoid", "groups": 8, "top_groups": 4, "renormalize": True, "scale": 2.5}),
    "odd groups": (15, 7, {"groups": 3, "top_groups": 2}),
    "groups of one": (6, 2, {"groups": 6, "top_groups": 3, "group_score": "max"}),
    "every group": (8, 3, {"groups": 4}),
}


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("setting", SETTINGS)
def test_settings(device, setting, biased):
    experts, top_k, options = SETTINGS[setting]
    logits = torch.randn(5, experts, device=device, requires_grad=True)
    bias = torch.randn(experts, device=device) - 2 if biased else None  # negative keys must still beat closed groups
    assert_matches_reference(functools.partial(anymoe.route, logits, top_k, bias=bias, **options))


def test_the_most_experts(device):
    assert_matches_reference(functools.partial(anymoe.route, torch.randn(2, 8192, device=device), 3))


@pytest.mark.parametrize("options", [{}, {"score": "sigmoid"}, {"groups": 3, "top_groups": 2}], ids=str)
@pytest.mark.parametrize("bias", [None, 0.0, torch.nan, -torch.inf])
def test_any_logits_give_distinct_valid_ids(device, options, bias):
    logits = torch.randn(5, 6, device=device)
    logits[0], logits[1], logits[2, 4], logits[3, 1] = torch.nan, -torch.inf, torch.inf, torch.nan
    options = {**options, "bias": None if bias is None else torch.full((6,), bias, device=device)}
    ids, weights = anymoe.route(logits, 3, **options)
    assert all(len(set(row) & set(range(6))) == 3 for row in ids.tolist())
    assert weights[0].isnan().all()
    for got, alone in zip((ids, weights), anymoe.route(logits[4:], 3, **options), strict=True):
        assert torch.equal(got[4:], alone)


def test_ties_go_to_the_lower_id(device):
    logits = torch.tensor([[0.0] * 8, [-0.0, 0.0] * 4, [0, 1, 0, 1, 0, 2, 0, 1]], device=device)
    assert anymoe.route(logits, 3)[0].tolist() == [[0, 1, 2], [0, 1, 2], [5, 1, 3]]
    assert anymoe.route(logits, 3, groups=4, top_groups=2)[0].tolist() == [[0, 1, 2], [0, 1, 2], [5, 1, 0]]


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_scores_that_round_alike_are_still_ranked(device, score):
    logits = torch.tensor([[-400.0, 30.0, -300.0, 40.0]], device=device)
    assert anymoe.route(logits, 4, score=score)[0].tolist() == [[3, 1, 2, 0]]


def test_the_bias_only_selects(device):
    logits = torch.tensor([[2.0, 0.0]], device=device, requires_grad=True)
    bias = torch.tensor([0.0, 5.0], device=device, requires_grad=True)
    ids, weights = anymoe.route(logits, 1, score="sigmoid", bias=bias)
    weights.sum().backward()
    assert (ids.item(), weights.item(), logits.grad.tolist(), bias.grad) == (1, 0.5, [[0, 0.25]], None)


def test_autocast_leaves_the_scores_in_fp32(device):
    call = functools.partial(anymoe.route, torch.randn(4, 8, device=device, requires_grad=True), 2)
    with torch.autocast(device.type, torch.bfloat16):
        assert_matches_reference(call)
