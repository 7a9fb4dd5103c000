import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import anymoe
from anymoe.activation import NAMED
from anymoe.ops.arguments import INTEGERS
from calls import experts_call, replace
from reference import assert_matches_reference, assert_same_bits, poisoned, results

CLAMPED = anymoe.Activation("silu", limit=0.5)


def own_gate(pre):
    gate, up = pre.chunk(2, 1)
    return gate.tanh() * up


@pytest.fixture(params=[True, False], ids=["training", "decoding"])
def trains(request):
    return request.param


@pytest.mark.parametrize(
    "activation", [*NAMED, CLAMPED, anymoe.Activation("gelu", gated=False, limit=0.5)], ids=lambda form: str(form)[:40]
)
def test_activations(device, activation, trains):
    assert_matches_reference(
        experts_call(device, torch.float32, experts=2, tokens=8, activation=activation, trains=trains)
    )


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_weight_layouts_across_tile_edges(device, interleaved, transposed, trains):
    options = {"interleaved": interleaved, "transposed": transposed, "biased": True, "trains": trains}
    tokens = 140 if trains else 7
    assert_matches_reference(experts_call(device, tokens=tokens, hidden=272, intermediate=144, experts=2, **options))


@pytest.mark.parametrize(
    ("activation", "expected"),
    [("swiglu", -400), (anymoe.Activation("silu", limit=10), -100), ("gpt_oss", -42)],
    ids=["plain", "clamped", "gpt_oss"],
)
def test_clamps(device, activation, expected, trains):
    one = torch.ones(1, 1, device=device, requires_grad=trains)
    gate_up = torch.tensor([[[20.0], [-20.0]]], device=device)
    y = anymoe.experts(one, torch.zeros_like(one).long(), one, gate_up, one[None], activation=activation)
    assert y.item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("activation", [CLAMPED, "relu"], ids=["clamped", "relu"])
def test_nan_shows_in_its_own_token_only(device, activation, trains):
    call = experts_call(device, activation=activation, trains=trains)
    call.args[0].detach()[3, 5] = torch.nan
    assert call().isnan().all(1).tolist() == call().isnan().any(1).tolist() == [row == 3 for row in range(16)]


def test_callable_activation(device, dtype, trains):
    call = experts_call(device, dtype, ids=[[0, 3], [-1, 3], [2, 0]], biased=True, trains=trains)
    assert_matches_reference(replace(call, activation=own_gate))


def test_callable_with_a_parameter_sees_no_unwritten_rows(device):
    slope = torch.tensor([0.25], device=device, requires_grad=True)
    call = experts_call(device, torch.float32, ids=[[0, -1], [9, 1]], activation="relu")
    call = replace(call, activation=lambda pre: F.prelu(pre, slope))
    with poisoned():
        (got,) = torch.autograd.grad(call().sum(), slope)
    with torch.no_grad():  # the result is linear in the slope
        low = call().sum()
        slope += 1
        torch.testing.assert_close(got[0], call().sum() - low, rtol=1e-4, atol=1e-4)


def test_an_activation_built_inside_compiled_code(device):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def clamped(call, limit):
        return anymoe.experts(*call, activation=anymoe.Activation(limit=limit))

    call = experts_call(device, torch.float32, trains=False)
    for limit in (0.5, 0.25):
        assert torch.equal(clamped(call.args, limit), call(activation=anymoe.Activation(limit=limit)))


def test_callable_compiles(device):
    torch.compiler.reset()
    call = replace(experts_call(device), activation=own_gate)
    assert_matches_reference(call, torch.compile(anymoe.experts, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize("weight_input", [False, True])
@pytest.mark.parametrize("integer", [torch.int32, torch.int64])
def test_ids_out_of_range_are_skipped(device, integer, weight_input, trains):
    ids = torch.tensor([[0, -1], [-1, -1], [3, 4]], dtype=integer)
    call = experts_call(device, ids=ids, biased=True, weight_input=weight_input, trains=trains)
    skipped = ((ids < 0) | (ids > 3)).to(device)
    call.args[2].detach()[skipped] = torch.nan
    got = assert_matches_reference(call)
    assert not got["output 0"][1].any()
    if trains:
        assert not got["gradient of 2"][skipped].any()


def test_an_id_is_not_cut_to_32_bits(device, trains):
    assert not experts_call(device, ids=[[2**32, 2**32 + 1], [-(2**32), 2**31]], trains=trains)().any()


def test_all_ids_skipped(device):
    assert not any(
        map(torch.any, assert_matches_reference(experts_call(device, ids=[[-1, 4]] * 5, biased=True)).values())
    )


def test_a_repeated_id_counts_twice(device, trains):
    assert_matches_reference(experts_call(device, ids=[[2, 2], [1, 2]], trains=trains))


def test_decoding_with_more_rows_on_one_expert_than_a_tile_holds(device):
    assert_matches_reference(experts_call(device, ids=[[5, 5]] * 20 + [[1, 5]], experts=48, trains=False))
    assert_matches_reference(experts_call(device, ids=[[5, 0]] * 70, experts=16, trains=False))


@pytest.mark.parametrize("integer", INTEGERS, ids=str)
def test_ids_of_any_integer_type(device, integer, trains):
    call = experts_call(device, ids=[[0, 1], [100, 1]], experts=2, trains=trains)
    assert torch.equal(replace(call, ids=call.args[1].to(integer))(), call())


def test_narrow_ids_with_more_experts_than_they_can_name(device, trains):
    ids = torch.tensor([[127, -1], [0, -128]], dtype=torch.int8)
    call = experts_call(device, ids=ids, experts=300, hidden=16, intermediate=16, trains=False)
    call.args[0].requires_grad_(trains)
    assert_matches_reference(call)


def test_weights_in_half_precision(device, trains):
    call = experts_call(device, trains=trains)
    assert_matches_reference(replace(call, weights=call.args[2].detach().bfloat16().requires_grad_(trains)))


def test_idle_experts_get_zero_gradients_and_their_weights_are_not_read(device):
    call = experts_call(device, ids=[[0]] * 5 + [[2]] * 11, biased=True, hidden=80, intermediate=48)
    clean = assert_matches_reference(call)
    for tensor in (*call.args[3:], call.keywords["gate_up_bias"], call.keywords["down_bias"]):
        tensor.detach()[1::2] = torch.nan
    assert_same_bits(results(call), clean)
    assert not clean["gradient of 3"][1::2].any()
    assert not clean["gradient of 4"][1::2].any()


@pytest.mark.parametrize("sizes", [{"hidden": 0}, {"intermediate": 0}], ids=["hidden", "intermediate"])
def test_widths_of_zero(device, sizes, trains):
    hidden, intermediate = {"hidden": 8, "intermediate": 8, **sizes}.values()
    new = functools.partial(torch.randn, device=device, requires_grad=trains)
    ids = torch.tensor([[0], [1], [1]], device=device)
    args = new(3, hidden), ids, new(3, 1), new(2, 2 * intermediate, hidden), new(2, hidden, intermediate)
    assert_matches_reference(functools.partial(anymoe.experts, *args, down_bias=new(2, hidden)))


@pytest.mark.parametrize("only", range(6))
def test_any_one_gradient_alone(device, only):
    call = experts_call(device, tokens=4, experts=2, biased=True, trains=False)
    x, _, *rest = call.args
    [x, *rest, call.keywords["gate_up_bias"], call.keywords["down_bias"]][only].requires_grad_()
    assert len(assert_matches_reference(call)) == 2


def test_frozen_weights_cost_no_weight_gradient(monkeypatch):
    from anymoe.ops import plain

    call = experts_call("cpu", trains=False)
    call.args[0].requires_grad_()
    monkeypatch.setattr(plain, "ragged_reduction", lambda *_: pytest.fail("computed a weight gradient"))
    assert_matches_reference(call)


def test_backward_keeps_only_the_inputs_and_the_pre_activation(device):
    call, kept = experts_call(device, transposed=True, hidden=96), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        call()
    inputs = {tensor.data_ptr() for tensor in call.args}
    assert [t.shape for t in kept if t.is_floating_point() and t.data_ptr() not in inputs] == [(16 * 2, 2 * 64)]


@pytest.mark.parametrize("transposed", [False, True])
def test_weight_gradients_have_their_weights_memory_order(device, transposed):
    call = experts_call(device, transposed=transposed)
    got = results(call)
    assert [got[f"gradient of {place}"].stride() for place in (3, 4)] == [w.stride() for w in call.args[3:]]


def test_backward_can_run_twice_and_take_the_gradient_of_a_sum(device):
    call = experts_call(device)
    leaves = [tensor for tensor in call.args if tensor.requires_grad]
    y = call()
    first = torch.autograd.grad(y.sum(), leaves, retain_graph=True)
    assert_same_bits(dict(enumerate(first)), dict(enumerate(torch.autograd.grad(y, leaves, torch.ones_like(y)))))


@pytest.mark.parametrize("changes", [{"precision": "fp8_rowwise"}, {"activation": "relu"}], ids=["fp8", "callable"])
def test_an_undefined_gradient(changes):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    call = experts_call("cpu", activation=changes.get("activation", "swiglu"))
    y = call(activation=Stop.apply) if "activation" in changes else Stop.apply(call(**changes))
    y.sum().backward()
    assert call.args[0].grad is None


def test_reentrant_checkpointing(device):
    call = experts_call(device)
    leaves = [tensor for tensor in call.args if tensor.requires_grad]
    expected = torch.autograd.grad(call().sum(), leaves)
    checkpoint(anymoe.experts, *call.args, use_reentrant=True).sum().backward()
    assert_same_bits(dict(enumerate(expected)), dict(enumerate(leaf.grad for leaf in leaves)))


@pytest.mark.parametrize("weight_input", [False, True])
@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16])
def test_autocast(device, low, weight_input):
    call = experts_call(device, torch.float32, biased=True, weight_input=weight_input)
    with torch.autocast(device.type, low):
        got = results(call)
    cast = results(call, cast=lambda t: t.to(low) if t.is_floating_point() and t.shape[-1] > 2 else t)
    assert got["output 0"].dtype == low
    assert got["gradient of 3"].dtype == torch.float32
    assert_same_bits(got, {name: tensor.to(got[name].dtype) for name, tensor in cast.items()})


def test_sums_are_in_fp32(device, trains):
    """256 + 1 is 256 in bf16, so a bf16 sum over the choices would lose all the ones."""
    weights = torch.tensor([[256.0] + [1.0] * 8], device=device)
    one = torch.ones(1, 1, dtype=torch.bfloat16, device=device, requires_grad=trains)
    assert anymoe.experts(one, weights.long() * 0, weights, one[None], one[None], activation="relu").item() == 264


def test_meta_tensors_give_shapes():
    assert results(experts_call("meta"))["gradient of 3"].shape == (4, 128, 64)
