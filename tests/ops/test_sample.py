import functools

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from anymoe.catalog.generating import sampler
from anymoe.ops.sample import Settings
from calls import moved
from reference import assert_matches_reference

SETTINGS = [Settings(), Settings(1), Settings(0.5, 1), Settings(2, 40, 0.9), Settings(1, 10**6), Settings(0.7, 0, 0.95)]
SETTINGS += [Settings(1, 0, 0), Settings(3, 0, 1, 0.3), Settings(1e-5, 5), Settings(1, 20, 0.8, 0, 1.3, 0.5, 0.5, 0)]


def sampler_call(device, logits, settings, seed=0):
    size, seeds = logits.shape[1], (seed + torch.arange(len(logits))) << 32
    tables = torch.randn(1, size), torch.randint(5, (1, size)).int(), torch.randint(2, (1, size)).byte()
    return moved(functools.partial(sampler, logits, torch.tensor(settings).float(), seeds, *tables), device)


@pytest.mark.parametrize(
    "size", [1, 50, pytest.param(20_000, marks=pytest.mark.exhaustive), pytest.param(151_936, marks=pytest.mark.gpu)]
)
def test_each_row_has_its_own_settings(device, size):
    settings = SETTINGS if size > 1 else SETTINGS[:-1]
    assert_matches_reference(sampler_call(device, 3 * torch.randn(len(settings), size).bfloat16(), settings))


@pytest.mark.parametrize("settings", [Settings(1.3), Settings(0.8, 9, 0.85), Settings(2, 0, 0.9, 0.2)])
def test_draws_follow_the_distribution_that_transformers_gives(settings):
    logits, count = torch.randn(1, 24), 4000
    warpers = [TemperatureLogitsWarper(float(settings.temperature)), TopKLogitsWarper(settings.top_k or 24)]
    warpers += [TopPLogitsWarper(settings.top_p), MinPLogitsWarper(settings.min_p)]
    expected = count * functools.reduce(lambda x, warp: warp(None, x), warpers, logits).softmax(1)[0]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    seen = sampler_call(device, logits.expand(count, -1), [settings] * count)().cpu().bincount(minlength=24)
    assert torch.equal(seen > 0, expected > 0)
    assert ((seen - expected) ** 2 / expected)[expected > 0].sum() < 50  # chi-squared, at one in a thousand


@pytest.mark.parametrize("settings", [Settings(), Settings(1, 3, 0.9)])
def test_logits_that_are_not_finite_give_no_token(device, settings):
    logits = torch.full((4, 40), -torch.inf)
    logits[:3, 7], logits[0, 33], logits[1, 0] = 1, torch.nan, torch.inf
    assert sampler_call(device, logits, [settings] * 4)().tolist() == [-1, -1, 7, -1]
