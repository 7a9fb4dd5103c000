"""Under reentrant checkpointing, a `Routing` has its gradients or raises."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from anymoe.nn import MoE

FIELDS = ["weights", "balance_loss", "z_loss"]
eager_and_compiled = pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.exhaustive)])


def make(compiled=False, device="cpu", **options):
    torch.compiler.reset()
    layer, x = MoE(16, 8, 4, 2, device=device, **options), torch.randn(12, 16, device=device, requires_grad=True)

    def run(x):
        return layer(x * 2, return_routing=True)

    return layer, torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run, x


def gradients(layer, x, loss):
    x.grad = None
    layer.zero_grad()
    loss.backward()
    return [x.grad, *(parameter.grad for parameter in layer.parameters())]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_that_would_be_lost_is_an_error(compiled):
    _, run, x = make(compiled)
    with torch.no_grad():
        run(x)
    for field in FIELDS:
        y, routing = checkpoint(run, x, use_reentrant=True)
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            (y.sum() + getattr(routing, field).sum()).backward()


@eager_and_compiled
@pytest.mark.parametrize("field", FIELDS)
def test_also_when_it_leaves_by_the_side_of_a_frozen_layer_in_eval_mode(device, field, compiled):
    layer, run, x = make(compiled, device, capacity_factor=1.0)
    layer.eval().requires_grad_(False)
    kept = []

    def keeping(x):
        y, routing = run(x)
        kept.append(getattr(routing, field))
        return y

    y = checkpoint(keeping, x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        (y.sum() + kept[0].sum()).backward()


@eager_and_compiled
def test_tensors_that_are_returned_directly_get_their_gradients(compiled):
    layer, run, x = make(compiled, capacity_factor=1.0)

    def unpacked(x):
        y, routing = run(x)
        return y, *(getattr(routing, field) for field in FIELDS)

    def loss(outputs):
        return sum(output.square().sum() for output in outputs)

    expected = gradients(layer, x, loss(unpacked(x)))
    assert_close(gradients(layer, x, loss(checkpoint(unpacked, x, use_reentrant=True))), expected)


@eager_and_compiled
def test_a_routing_that_is_only_read_is_no_error(compiled):
    layer, run, x = make(compiled)
    y, expected = run(x)
    expected_gradients = gradients(layer, x, y.sum())
    y, routing = checkpoint(run, x, use_reentrant=True)
    assert_close(gradients(layer, x, y.sum()), expected_gradients)
    assert_close(routing, expected)


@eager_and_compiled
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_gives_constants(mode, compiled):
    _, run, x = make(compiled)
    with mode():
        checkpointed = checkpoint(run, x, use_reentrant=True)[1].balance_loss.numpy()
        _, routing = run(x)
    assert checkpointed == routing.balance_loss.item()
    assert not any(tensor.requires_grad for tensor in routing)
