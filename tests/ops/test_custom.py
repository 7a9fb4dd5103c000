"""Eager calls skip their custom operators, and nothing but the time may show it."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from anymoe.catalog.operators import OPERATORS
from anymoe.ops import plain
from anymoe.ops.backend import backend_for
from anymoe.shapes import Shape
from calls import moved

DIFFERENTIABLE = ["route", "grouped_mm", "experts", "experts_fp8", "rms_norm", "add_rms_norm"]


def build(name, device="cpu"):
    return moved(OPERATORS[name].build(Shape(16, 16, 2, 2), 3, torch.float32, "cpu"), device)


def first_result(call):
    return next(filter(torch.is_floating_point, tree_leaves(call())))


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "experts_decode"])
def test_an_ordinary_call_reaches_no_operator(name):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        if (y := first_result(build(name))).requires_grad:
            y.sum().backward()
    names = {event.name for event in profile.events()}
    assert any(name.startswith("aten::") for name in names)
    assert not [name for name in names if name.startswith("anymoe::")]


@pytest.mark.parametrize("name", ["experts_decode", "rms_norm"])
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_tracer_sees_the_operator(name, pre_dispatch):
    call = build(name)
    with torch.no_grad():
        traced = make_fx(lambda *args: call.func(*args, **call.keywords), pre_dispatch=pre_dispatch)(*call.args)
    assert "torch.ops.anymoe." in traced.code


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_result_may_be_changed_in_place(device, name):
    call = build(name, device)
    (expected,) = torch.autograd.grad((2 * first_result(call)).square().sum(), call.args[0])
    (got,) = torch.autograd.grad(first_result(call).mul_(2).square().sum(), call.args[0])
    assert torch.equal(got, expected)


def test_gradients_that_have_no_memory_of_their_own(device):
    call = build("experts", device)
    x, y = call.args[0], call()
    (zero,) = torch.autograd.grad(y.sgn().sum(), x, retain_graph=True)  # `sgn` gives a lazy tensor of zeros
    assert not zero.any()
    grads = torch.randn(2, *y.shape, device=device)
    (batched,) = torch.autograd.grad(y, x, grads, retain_graph=True, is_grads_batched=True)
    assert torch.equal(batched[1], torch.autograd.grad(y, x, grads[1])[0])


@pytest.mark.parametrize("name", ["experts", "rms_norm"])
def test_a_second_derivative_is_an_error(name):
    call = build(name)
    (grad,) = torch.autograd.grad(call().square().sum(), call.args[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        grad.sum().backward()


def test_devices_without_kernels_take_the_plain_path_and_say_so_once():
    with pytest.warns(UserWarning, match="no kernels for mps") as said:
        assert [backend_for(torch.device("mps")) for _ in range(2)] == [plain] * 2
    assert len(said) == 1
