import dataclasses

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anymoe
import reference
from anymoe.operands import BLOCK_BYTES, BLOCK_VALUES, Groups
from anymoe.ops.backend import backend_for
from anymoe.targets import TARGETS
from calls import experts_call, grouped_mm_call, laid_out, replace, with_adapters
from reference import assert_matches_reference, assert_same_bits, poisoned, results

SKIPPING = [[0, 1], [2, -1], [1, 1]] * 5


def in_mxfp8(call):
    return replace(call, precision="mxfp8")


def assert_follows_the_recipe(call):
    """The results are far nearer to the recipe's than to the unrounded ones, so every product is in MXFP8."""
    with poisoned():
        got = results(in_mxfp8(call))
    recipe = results(in_mxfp8(call), reference.REFERENCES[call.func])
    unrounded = results(call, reference.REFERENCES[call.func])
    for name in got.keys() - {"gradient of down_bias"}:
        ours, theirs, neither = (found[name].float() for found in (got, recipe, unrounded))
        assert (ours - theirs).norm() < 0.35 * (neither - theirs).norm(), name


def uneven(call):
    """The first argument's sizes differ so much that spans which were cut elsewhere would round otherwise."""
    x = call.args[0].detach()
    x.mul_(torch.where(torch.rand(x.shape) < 0.01, 1.0, 2.0**-15).to(x))
    return call


def quantized(x):
    """A [128,128] matrix's values and scales as bytes: along its rows, then along its columns."""
    groups = Groups(torch.tensor([0, 128], dtype=torch.int32, device=x.device))
    for blocks in backend_for(x.device).mx_quantize(x, groups, True, True)[:2]:
        values, scales = blocks[0].cpu().split([BLOCK_VALUES, BLOCK_BYTES - BLOCK_VALUES])
        yield values.view(128, 128), scales.view(32, 4, 4).transpose(0, 1).reshape(128, 4)


def test_known_bits(device):
    """They are torchao's: the scale rounds up, an infinity saturates, and NaN fills its span."""
    x = torch.zeros(128, 128, dtype=torch.bfloat16)
    x[:7, 0] = torch.tensor([448, 450, -1, 0, 1e-37, torch.inf, torch.nan])
    x[:7, 1] = torch.tensor([17, 17, 0.3, 0, 0, 1, 1])
    for values, scales in (next(quantized(x.to(device))), [*quantized(x.T.to(device))][1]):
        assert scales[:7, 0].tolist() == [127, 128, 119, 0, 0, 254, 255]
        numbers = values.view(torch.float8_e4m3fn).float()
        assert numbers[:6, :2].tolist() == [[448, 16], [224, 8], [-256, 80], [0, 0], [0, 0], [448, 0]]
        assert numbers[6, :32].isnan().all()
        assert not numbers[6, 32:].any()


@pytest.mark.exhaustive
def test_the_bits_are_torchaos_at_every_exponent(device):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    bits = torch.arange(256)[:, None] * 128 + torch.tensor([0, 1, 95, 96, 97, 127])  # 96 is the mantissa of 448
    for largest in bits.clamp(max=0x7F80).short().view(torch.bfloat16).view(3, 512):
        x = (torch.rand(512, 32) * 2 - 1) * largest[:, None].clamp(max=3e38)
        x[:, 5] = largest
        x = x.bfloat16().view(128, 128)
        for (values, scales), rows in zip(quantized(x.to(device)), (x, x.T.contiguous()), strict=True):
            expected = mx.to_mx(rows, torch.float8_e4m3fn, 32, mx.ScaleCalculationMode.RCEIL)
            assert torch.equal(scales, expected[0].view(torch.uint8))
            assert torch.equal(values, expected[1].view(torch.uint8))


@pytest.mark.exhaustive
def test_groups_and_widths_need_no_padding(device):
    assert_follows_the_recipe(uneven(grouped_mm_call(device, [1, 0, 131], torch.float32, rows=140, depth=133, cols=35)))


@pytest.mark.exhaustive
def test_a_step_rounds_as_the_recipe_says(device):
    assert_follows_the_recipe(experts_call(device, torch.float32, ids=SKIPPING, experts=3, biased=True))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options",
    [
        {"intermediate": 40, "hidden": 24},
        {"intermediate": 96, "interleaved": True, "transposed": True, "activation": "gpt_oss", "biased": True},
        {"intermediate": 160, "activation": "relu2"},
        {"intermediate": 128, "hidden": 128, "trains": False},
    ],
    ids=["odd", "interleaved", "ungated", "inference"],
)
def test_other_layouts_and_activations(device, options):
    assert_follows_the_recipe(experts_call(device, torch.float32, ids=SKIPPING, experts=3, **options))


@pytest.mark.exhaustive
@pytest.mark.parametrize("only", [0, 3, 4])
def test_any_one_gradient_alone(device, only):
    call = experts_call(device, tokens=8, experts=2, trains=False)
    call.args[only].requires_grad_()
    assert_matches_reference(in_mxfp8(call))


@pytest.mark.exhaustive
def test_adapters_and_a_callers_activation(device):
    call = in_mxfp8(experts_call(device, torch.float16, ids=SKIPPING, experts=3))
    assert_matches_reference(replace(call, activation=lambda pre: pre[:, ::2].tanh() * pre[:, 1::2]))
    assert_matches_reference(with_adapters(call, 4))


@pytest.mark.exhaustive
def test_a_checkpoint_gives_the_same_bits(device):
    call = in_mxfp8(experts_call(device, experts=2))

    def checkpointed(*arguments, **options):
        return checkpoint(lambda *tensors: anymoe.experts(*tensors, **options).sin(), *arguments, use_reentrant=False)

    assert_same_bits(results(call, checkpointed), results(call, lambda *a, **k: anymoe.experts(*a, **k).sin()))


@pytest.mark.exhaustive
def test_nan_reaches_no_other_token_and_no_other_expert(device):
    call = in_mxfp8(experts_call(device, ids=[[0], [1], [0], [1]], experts=2))
    call.args[0].detach()[2, 5] = torch.nan
    got = results(call)
    assert got["output 0"].isnan().any(1).tolist() == [False, False, True, False]
    assert got["gradient of 3"].isnan().flatten(1).any(1).tolist() == [True, False]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("rows", "depth", "cols"), [(0, 8, 8), (3, 0, 8), (3, 8, 0)])
def test_empty_sizes(device, rows, depth, cols):
    assert_matches_reference(in_mxfp8(grouped_mm_call(device, [rows, 0], depth=depth, cols=cols)))


@pytest.mark.kernels
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["sm_100", "gfx950"])
def test_the_native_targets_tiles(device, name):
    from anymoe.kernels.device import assume_target, current_target

    if TARGETS[name].descriptors > current_target().descriptors:
        pytest.skip("this GPU has no descriptors")
    call = experts_call(device, torch.float16, tokens=260, hidden=272, intermediate=288, experts=2, top_k=1)
    with assume_target(dataclasses.replace(TARGETS[name], processors=2)):
        assert_follows_the_recipe(replace(call, x=laid_out(call.args[0], "padded")))


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["sm_80", "gfx942"])
def test_a_gpu_without_its_type_refuses(device, name):
    from anymoe.kernels.device import assume_target

    with assume_target(TARGETS[name]), pytest.raises(ValueError, match=f"this GPU is {name}, which has no FP8 of type"):
        in_mxfp8(experts_call(device))()


def test_the_layer_passes_it_on():
    layer, x = anymoe.nn.MoE(32, 16, 2, 2, precision="mxfp8"), torch.randn(9, 32)
    arguments = x, *layer.router(x), layer.experts.gate_up_proj, layer.experts.down_proj
    assert torch.equal(layer(x), anymoe.experts(*arguments, precision="mxfp8"))
    assert not torch.equal(layer(x), anymoe.experts(*arguments, precision="fp8_rowwise"))
