"""Under a checkpoint, the second forward pass stops before the down projection unless its result is needed."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, set_checkpoint_early_stop

import anymoe
from anymoe.formats import pack
from anymoe.ops.experts import autograd
from calls import experts_call, replace, with_adapters
from reference import assert_same_bits, poisoned, results


@pytest.fixture
def finishes(monkeypatch):
    """An entry for each down projection that ran during backward, through the node that may leave it out."""
    seen, real = [], autograd._finish
    monkeypatch.setattr(autograd, "_finish", lambda *arguments: (seen.append(True), real(*arguments)))
    return seen


@pytest.fixture
def wholes(monkeypatch):
    """An entry for each forward pass that cannot stop halfway."""
    seen, real = [], autograd.whole
    monkeypatch.setattr(autograd, "whole", lambda *arguments: (seen.append(True), real(*arguments))[1])
    return seen


def adapted(device, **options):
    options = {"hidden": 32, "intermediate": 32, "experts": 2, "ids": [[0, 1], [-1, 1], [1, 1]], **options}
    return with_adapters(experts_call(device, biased=True, **options), 3)


def checkpointed(function, **options):
    return lambda *args, **keywords: checkpoint(function, *args, use_reentrant=False, **options, **keywords)


def assert_unchanged(call, function, wrapped):
    with poisoned():
        assert_same_bits(results(call, function), results(call, wrapped))


def residual(x, *args, **keywords):
    return x + anymoe.experts(x, *args, **keywords)


def in_place(x, *args, **keywords):
    return anymoe.experts(x, *args, **keywords).add_(x).sin()


def test_the_down_projection_is_skipped(device, finishes, wholes):
    assert_unchanged(adapted(device), residual, checkpointed(residual))
    assert (len(wholes), len(finishes)) == (2, 0)


def test_it_runs_when_a_later_gradient_needs_the_result(device, finishes):
    assert_unchanged(adapted(device), in_place, checkpointed(in_place))
    assert len(finishes) == 1


def test_without_an_early_stop(finishes):
    with set_checkpoint_early_stop(False):
        assert_unchanged(adapted("cpu"), residual, checkpointed(residual))
    assert len(finishes) == 1


def test_only_the_last_of_two_layers_is_cut_short(finishes):
    def twice(x, *args, **keywords):
        return residual(residual(x, *args, **keywords), *args, **keywords)

    assert_unchanged(adapted("cpu"), twice, checkpointed(twice))
    assert len(finishes) == 1


def test_nested_checkpoints():
    def outer(inner):
        return lambda *args, **keywords: inner(*args, **keywords).sin()

    assert_unchanged(adapted("cpu"), outer(residual), checkpointed(outer(checkpointed(residual))))


@pytest.mark.parametrize("keeps", [False, True])
def test_selective_checkpoints(keeps):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.anymoe.experts.default] * keeps)
    assert_unchanged(adapted("cpu"), residual, checkpointed(residual, context_fn=contexts))


def test_a_retained_graph_is_recomputed_again():
    call = adapted("cpu")
    loss = checkpointed(residual)(*call.args, **call.keywords).sum()
    assert torch.equal(*(torch.autograd.grad(loss, call.args[0], retain_graph=True)[0] for _ in range(2)))


def test_dropout_draws_the_same_mask_again():
    def seeded(function):
        return lambda *args, **keywords: (torch.manual_seed(1), function(*args, **keywords, adapter_dropout=0.5))[1]

    assert_unchanged(adapted("cpu"), seeded(residual), seeded(checkpointed(residual)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("function", [residual, in_place])
@pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])
def test_packed_stacks(device, format, function):
    """With widths and rows that Hopper's own kernel takes, which leaves the activation shuffled between the halves."""
    call = adapted(device, hidden=192, intermediate=192, ids=None, tokens=12)
    call = replace(call, gate_up=pack(call.args[3], format), down=pack(call.args[4], format))
    assert_unchanged(call, function, checkpointed(function))
