"""Low-rank adapters as `anymoe.experts` takes them."""

import functools

import pytest
import torch

import anymoe
from anymoe.formats import pack
from calls import LAYOUTS, experts_call, laid_out, replace, with_adapters
from reference import assert_matches_reference, assert_rows_close, assert_same_bits, results

NAMES = "gate_up_adapter", "down_adapter"
IDS = [[0, 1], [-1, 1], [1, 1], [2, 0], [0, -1]]  # of two experts, so three slots are skipped
sweep = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def adapted(device, rank=3, dtype=torch.float32, factors=None, **options):
    options = {"hidden": 32, "intermediate": 32, "experts": 2, "ids": IDS, **options}
    return with_adapters(experts_call(device, dtype, **options), rank, factors)


def changed(call, change):
    """With `change(a, b, scale)` for each adapter."""
    return replace(call, **{name: change(*call.keywords[name]) for name in NAMES})


def dropping(share):
    return functools.partial(anymoe.experts, adapter_dropout=share)


@pytest.mark.parametrize("scale", [-2, sweep(0), sweep(0.25)])
def test_the_scale(device, scale):
    assert_matches_reference(changed(adapted(device), lambda a, b, _: (a, b, scale)))


def test_a_pair_has_a_scale_of_one(device):
    assert_matches_reference(changed(adapted(device, trains=False), lambda a, b, _: (a, b)))


def test_a_compiled_call_follows_the_scale():
    torch.compiler.reset()
    compiled, call = torch.compile(anymoe.experts, fullgraph=True, backend="eager"), adapted("cpu", trains=False)
    for scale in (0.5, 2.0, 3.0):
        assert_matches_reference(changed(call, lambda a, b, _, scale=scale: (a, b, scale)), compiled)


@pytest.mark.exhaustive
@pytest.mark.parametrize("rank", [0, 1, 16, 17, 80])
@pytest.mark.parametrize(
    "options", [{}, {"trains": False}, {"trains": False, "ids": [[-1, 1]]}], ids=["training", "few", "one_token"]
)
def test_ranks(device, rank, options):
    assert_matches_reference(adapted(device, rank, **options))


@pytest.mark.parametrize(
    ("dtype", "factors"),
    [(torch.bfloat16, torch.float32), sweep(torch.float16, torch.bfloat16), sweep(torch.float32, torch.float16)],
    ids=str,
)
def test_factors_act_as_if_cast_and_get_gradients_in_their_own_dtype(device, dtype, factors):
    call = adapted(device, dtype=dtype, factors=factors)
    got, cast = results(call), results(changed(call, lambda a, b, scale: (a.to(dtype), b.to(dtype), scale)))
    for name, value in got.items():
        assert value.dtype == (factors if "adapter" in name else cast[name].dtype)
        assert_rows_close(value, cast[name].double(), cast[name].to(value.dtype), name, dtype)


@pytest.mark.parametrize("layout", ["reversed", *[sweep(layout) for layout in LAYOUTS[2:]]])
def test_factors_in_any_layout(device, layout):
    call = adapted(device, 16)
    assert_matches_reference(changed(call, lambda a, b, scale: (laid_out(a, layout), laid_out(b, layout), scale)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("factor", [0, 1], ids=["a", "b"])
def test_one_factor_of_one_adapter_trains(device, name, factor):
    call = replace(adapted(device, trains=False), **{other: None for other in NAMES if other != name})
    call.keywords[name][factor].requires_grad_()
    assert list(assert_matches_reference(call)) == ["output 0", f"gradient of {name}[{factor}]"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("place", ["gate_up", "down"])
def test_one_packed_stack_beside_a_plain_one(device, place):
    call = adapted(device)
    assert_matches_reference(replace(call, **{place: pack(call.args[3 + (place == "down")], "int4")}))


def test_dropping_next_to_nothing(device):
    assert_matches_reference(adapted(device, biased=True), dropping(1e-12))


def test_dropping_everything_leaves_the_stacks():
    call = adapted("cpu")
    got, bare = results(call, dropping(1)), results(replace(call, **dict.fromkeys(NAMES)))
    torch.testing.assert_close({name: got.pop(name) for name in bare}, bare)
    assert [bool(grad.any()) for grad in got.values()] == [False] * 4


@pytest.mark.parametrize("name", NAMES)
def test_dropout_drops_its_share_and_scales_up_the_rest(name):
    """One stack is the identity. The other is zero, and has the identity as its adapter."""
    x, eye = torch.ones(512, 32, requires_grad=True), torch.eye(32)[None]
    stacks = (0 * eye, eye) if name == "gate_up_adapter" else (eye, 0 * eye)
    routing = torch.zeros(512, 1, dtype=torch.int64), torch.ones(512, 1)
    y = anymoe.experts(x, *routing, *stacks, activation="relu", adapter_dropout=0.25, **{name: (eye, eye, 3)})
    assert y.unique().tolist() == pytest.approx([0, 4])
    assert (y == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert len(y.unique(dim=0)) > 500
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_gradients_follow_the_mask_of_the_forward_pass():
    call = adapted("cpu")

    def seeded(*args, **keywords):
        torch.manual_seed(1)
        return anymoe.experts(*args, **keywords, adapter_dropout=0.5)

    assert_same_bits(results(call, seeded), results(call, seeded))
    for leaf in (call.args[0], *call.keywords[NAMES[0]][:2], *call.keywords[NAMES[1]][:2]):
        (grad,) = torch.autograd.grad(seeded(*call.args, **call.keywords).sum(), leaf)
        step, sums = 1e-2 * grad / grad.norm(), []
        for move in (step, -2 * step):
            leaf.detach().add_(move)
            sums.append(seeded(*call.args, **call.keywords).sum().item())
        assert (sums[0] - sums[1]) / 2e-2 == pytest.approx(grad.norm().item(), rel=1e-2)


@pytest.mark.parametrize("share", [-0.1, 1.5, float("nan"), "0.1"])
def test_a_bad_share_is_refused(share):
    with pytest.raises(ValueError, match="adapter_dropout is"):
        adapted("cpu")(adapter_dropout=share)


def test_a_scale_that_could_want_a_gradient_is_refused():
    with pytest.raises(TypeError, match=r"gate_up_adapter\[2\] is a Tensor"):
        changed(adapted("cpu"), lambda a, b, scale: (a, b, torch.tensor(scale)))()
