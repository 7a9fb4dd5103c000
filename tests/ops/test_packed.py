"""`experts` on packed weights, beyond what the table's tests hold."""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F

import anymoe
from anymoe.formats import Packed, pack
from anymoe.nn.linear import PackedLinear
from anymoe.targets import TARGETS
from calls import experts_call, replace
from reference import assert_matches_reference, assert_rows_close, decoded


@pytest.fixture(params=["nvfp4", "mxfp4", "fp8_block"])
def format(request):
    return request.param


def packed_call(device, formats, **options):
    call = experts_call(device, **options)
    formats = [formats] * 2 if isinstance(formats, str) else formats
    gate_up, down = (pack(w, format) if format else w for w, format in zip(call.args[3:], formats, strict=True))
    return replace(call, gate_up=gate_up, down=down)


@pytest.mark.parametrize("tokens", [1, 20, 40, 70, 260], ids=["by row", "by expert", "32 rows", "64 rows", "unpacked"])
def test_each_inference_path(device, format, tokens):
    """The widths end inside a step of the sum, and inside an FP8 scale block."""
    sizes = {"hidden": 288, "intermediate": 96, "biased": True} if device.type == "cuda" or tokens < 40 else {}
    assert_matches_reference(packed_call(device, format, tokens=tokens, trains=False, **sizes))


def test_more_slots_than_one_launch_sorts(device):
    sizes = {"hidden": 32, "intermediate": 32, "experts": 9, "top_k": 4}
    assert_matches_reference(packed_call(device, "nvfp4", tokens=130, trains=False, **sizes))


@pytest.mark.parametrize("experts", [4, 16], ids=["by expert", "by row"])
@pytest.mark.parametrize(
    "ids", [[[0, -1], [-1, -1], [3, 16], [2, 2], [3, 2**40]], [[-1, 99]] * 3, [[3, 3]] * 7], ids=["some", "all", "same"]
)
def test_skipped_and_repeated_ids(device, ids, experts):
    assert_matches_reference(packed_call(device, "nvfp4", ids=ids, experts=experts, trains=False))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("formats", [("nvfp4", None), (None, "mxfp4"), ("fp8_block", "nvfp4"), ("mxfp4", "fp8_block")])
def test_the_two_stacks_may_differ(device, formats, trains):
    assert_matches_reference(packed_call(device, formats, tokens=4, trains=trains))


@pytest.mark.parametrize("activation", ["relu2", F.tanh])
def test_ungated_and_callable_activations(device, activation):
    call = packed_call(device, "nvfp4", tokens=4, activation="relu2", trains=callable(activation))
    assert_matches_reference(replace(call, activation=activation))


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["sm_80", "sm_120", "gfx942", "gfx1100"])
def test_other_targets_tiles_and_decoders(device, format, target):
    from anymoe.kernels.device import assume_target

    with assume_target(dataclasses.replace(TARGETS[target], descriptors=False)):
        for tokens in (3, 20, 40, 70):
            assert_matches_reference(packed_call(device, format, tokens=tokens, hidden=544, trains=False))


def test_gate_and_up_keep_their_own_global_scales(device):
    """Every code and block scale is 1 and x sums to 1, so gate is 2, up is 8, and each result is their activation."""

    def ones(rows, global_scales):
        codes, scales = (torch.full((1, rows, n), byte, dtype=torch.uint8) for n, byte in ((16, 0x22), (2, 0x38)))
        return Packed("nvfp4", codes, scales, global_scales[None]).to(device)

    gate_up, down = ones(64, torch.tensor([2.0, 8.0]).repeat_interleave(32)), ones(32, torch.full((32,), 1 / 32))
    x, ids = torch.full((1, 32), 1 / 32, device=device), torch.zeros(1, 1, dtype=torch.int64, device=device)
    y = anymoe.experts(x, ids, torch.ones(1, 1, device=device), gate_up, down)
    torch.testing.assert_close(y, torch.full_like(y, 14.0928), rtol=1e-4, atol=0)


@pytest.mark.parametrize("shape", [(2, 1), (40,), (130,), (0,)])
def test_dense_layer(device, format, shape):
    bias = torch.nn.Parameter(torch.randn(40))
    layer = PackedLinear(pack(torch.randn(1, 40, 96), format), bias).to(device, torch.bfloat16)
    x = torch.randn(*shape, 96, device=device, dtype=torch.bfloat16)

    def results(function, x):
        y = function(x.requires_grad_())
        return y.detach(), *torch.autograd.grad(y, x, torch.ones_like(y))

    exact = results(lambda x: F.linear(x, decoded(layer.packed)[0], layer.bias.double()), x.double())
    rough = results(functools.partial(F.linear, weight=layer.weight, bias=layer.bias), x)
    for triple in zip(results(layer, x), exact, rough, strict=True):
        assert_rows_close(*triple)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"precision": "fp8_rowwise"}, "precision is 'fp8_rowwise', but must be None, since gate_up is packed"),
        ({"down": pack(torch.ones(4, 32, 64), "nvfp4")}, r"down has shape \[4, 32, 64\], but must be \[E, 64, I\]"),
        ({"gate_up": pack(torch.ones(4, 128, 64, device="meta"), "mxfp4")}, "gate_up is on meta, but must be on cpu"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        replace(packed_call("cpu", "nvfp4"), **changes)()
