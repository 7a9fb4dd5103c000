"""Only a GPU's kernels can show the bits. Elsewhere these tests see that the results stay right."""

import contextlib
import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anymoe
from anymoe.formats import pack
from anymoe.invariance import is_invariant
from anymoe.targets import TARGETS

KINDS = {
    "plain": {},
    "biased": {"activation": "gpt_oss", "bias": True, "score": "sigmoid", "groups": 2, "top_groups": 1},
    "no gate": {"activation": "gelu", "weight_input": True, "dtype": torch.float16},
    "fp32": {"dtype": torch.float32},
    "fp8": {"precision": "fp8_rowwise"},
    "adapted": {"rank": 24},
    "nvfp4": {"format": "nvfp4"},
    "nvfp4, adapted": {"format": "nvfp4", "rank": 16, "bias": True},
    "int4": {"format": "int4"},
    "fp8_block": {"format": "fp8_block"},
    "mxfp4, odd": {"format": "mxfp4", "intermediate": 160},
    "as sm_80": {"target": "sm_80"},
}


def build(device, hidden=512, intermediate=256, dtype=torch.bfloat16, format=None, rank=None, **options):
    options |= {"shared_intermediate": intermediate, "device": device, "dtype": dtype}
    layer = anymoe.nn.MoE(hidden, intermediate, 8, 2, **options)
    for name in ("gate_up_proj", "down_proj") if format else ():
        packed = pack(getattr(layer.experts, name).detach(), format)
        delattr(layer.experts, name)
        setattr(layer.experts, name, packed)
    if rank:
        anymoe.nn.add_adapters(layer, rank)
        for parameter in layer.experts.adapter.parameters():
            torch.nn.init.normal_(parameter, std=0.1)
    return layer, torch.randn(20_000 if device.type == "cuda" else 6, hidden, device=device, dtype=dtype)


def differing(function, x):
    """The counts of tokens, each from another place in x, that get other bits than they do in the whole of it."""
    whole = function(x.detach().requires_grad_())
    with torch.no_grad():
        counts = [*range(1, 601), 1040, 4096, 4099, 16_000]
        wrong = [
            count
            for count in counts
            if not torch.equal(function(x[3 * count % 997 :][:count]), whole[3 * count % 997 :][:count])
        ]
    return wrong + [
        -count for count in (1, 7, 300) if not torch.equal(function(x[:count].requires_grad_()), whole[:count])
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_token_has_the_same_bits_at_every_count_with_gradients_or_without(device, kind):
    from anymoe.kernels.device import assume_target

    options = dict(KINDS[kind])
    target = options.pop("target", None)
    with anymoe.batch_invariant(), assume_target(TARGETS[target]) if target else contextlib.nullcontext():
        assert differing(*build(device, **options)) == []


@pytest.mark.gpu
def test_without_it_the_bits_do_differ(device):
    assert differing(*build(device))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [512, 1001, 20_000])
def test_the_norms_need_no_asking(device, width):
    x, weight = torch.randn(20_000, width, device=device).bfloat16(), torch.randn(width, device=device).bfloat16()
    assert differing(functools.partial(anymoe.rms_norm, weight=weight), x) == []
    assert differing(lambda x: anymoe.add_rms_norm(x, x.square(), weight)[0], x) == []


@pytest.mark.filterwarnings("ignore:batch_invariant holds")
@pytest.mark.parametrize("kind", ["biased", "nvfp4, adapted"])
def test_it_changes_values_and_gradients_by_rounding_alone(device, kind):
    layer, x = build(device, **KINDS[kind] | {"hidden": 64, "intermediate": 32, "dtype": torch.float32})
    x, results = x[:6].requires_grad_(), []
    for enabled in (False, True):
        with anymoe.batch_invariant(enabled):
            leaves = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
            results.append([y := layer(x), *torch.autograd.grad(y.square().sum(), leaves)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:batch_invariant holds")
def test_the_router_and_the_shared_expert_leave_pytorchs_products_also_when_compiled():
    layer, x = build(torch.device("cpu"), 32, 16)
    graphs = []
    compiled = torch.compile(
        lambda x: checkpoint(layer, x, use_reentrant=False),
        backend=lambda graph, _: graphs.append(graph.print_readable(False)) or graph,
        fullgraph=True,
    )
    compiled(x)
    with anymoe.batch_invariant():
        compiled(x)
    assert [graph.count("anymoe.dense") for graph in graphs] == [0, 3]


def test_a_block_holds_inside_a_compiled_function_and_when_it_is_entered_again():
    layer, x = build(torch.device("cpu"), 32, 16)
    ids, weights = layer.router(x)

    def run(x):
        with anymoe.batch_invariant():
            return layer.experts(x, ids, weights)

    with pytest.warns(UserWarning, match="on a GPU alone"):  # which a step says only if it finds the setting on
        torch.compile(run, backend="eager")(x)
    block = anymoe.batch_invariant()
    for _ in range(2):
        with block:
            assert is_invariant()
        assert not is_invariant()


def test_a_plain_call_stays_and_a_block_ends_and_the_cpu_says_that_it_cannot():
    layer, x = build(torch.device("cpu"), 32, 16)
    anymoe.batch_invariant()
    try:
        with pytest.raises(KeyError), anymoe.batch_invariant(False):
            raise KeyError
        with pytest.warns(UserWarning, match="on a GPU alone"):
            layer(x)
    finally:
        anymoe.batch_invariant(False)
    assert not is_invariant()
