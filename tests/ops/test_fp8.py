import dataclasses
import functools

import pytest
import torch

import anymoe
import reference
import reference_fp8
from anymoe.fp8 import quantize_groups, quantize_rows, scaled_grouped_mm
from anymoe.targets import TARGETS
from calls import experts_call, grouped_mm_call, moved, replace
from reference import assert_matches_reference, assert_rows_close, results

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def in_fp8(call):
    return replace(call, precision="fp8_rowwise")


def every_way(x, **options):
    """x's rows quantized by each of the three kinds of call, as (values in fp32, scales)."""
    ends = torch.tensor([x.shape[1]], device=x.device)
    by_group, transposed = (
        quantize_groups(x, ends, dim=1, **options),
        quantize_groups(x.T.contiguous(), ends, dim=0, **options),
    )
    found = [quantize_rows(x, **options), (by_group[0], by_group[1][0]), (transposed[0].T, transposed[1][0])]
    return [(q.float(), scales) for q, scales in found]


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("ends", [[64, 512], [0, 1, 1, 130, 131, 500], [0, 0]], ids=str)
def test_skewed_groups(device, ends, dim, power_of_two):
    x = (torch.randn(512, 32) * torch.randn(512, 1).mul(3).exp()).bfloat16().movedim(0, dim).contiguous()
    x.movedim(dim, 0)[ends[-1] :] = torch.nan
    call = functools.partial(quantize_groups, x, torch.tensor(ends), dim=dim, power_of_two=power_of_two)
    q = assert_matches_reference(moved(call, device))["output 0"]
    assert q.stride(dim) == 1


def test_rows_with_any_leading_shape_and_wider_than_a_block(device):
    x = torch.randn(2, 1, 2, 9008, dtype=torch.bfloat16, device=device)
    x[0, ..., -1] = 100
    assert_matches_reference(functools.partial(quantize_rows, x))
    assert_matches_reference(functools.partial(quantize_rows, x[0, 0, 0]))


@pytest.mark.parametrize("power_of_two", [False, True])
def test_zeros_stay_zero_extremes_stay_finite_and_nan_shows(device, power_of_two):
    x = torch.tensor([[0, 0], [3e38, -3e38], [1e-40, 0], [1, torch.nan], [1, -torch.inf], [-2, 1]], device=device)
    for q, scales in every_way(x, power_of_two=power_of_two):
        back = q.double() * scales[:, None]
        assert back[0].tolist() == [0, 0]
        assert scales[0] > 0
        torch.testing.assert_close(back[[1, 2, 5]], x[[1, 2, 5]].double(), rtol=0.07, atol=1e-30)
        assert back[3:5].isnan().all()


def test_known_values_in_both_dialects():
    x = torch.tensor([[6.0, -3.0, 0.1]])
    for dtype, expected in ((FN, [448, -224, 7.5]), (FNUZ, [240, -120, 4])):
        for q, scales in every_way(x, dtype=dtype):
            assert q[0].tolist() == expected
            assert scales.item() == pytest.approx(6 / expected[0])
    for q, scales in every_way(x, power_of_two=True):
        assert (q[0].tolist(), scales.item()) == ([384, -192, 6.5], 1 / 64)


@pytest.mark.parametrize(
    "call",
    [
        lambda device: grouped_mm_call(device, [1, 15, 0, 17, 130], torch.float32, rows=170, depth=48, cols=32),
        lambda device: experts_call(device, torch.float32, ids=[[0, 1], [3, -1], [1, 1]] * 9, biased=True),
        lambda device: experts_call(device, torch.float32, trains=False),
    ],
    ids=["grouped_mm", "experts", "inference"],
)
def test_every_product_rounds_as_the_recipe_says(device, call):
    """The result is far nearer to the recipe's than to the unrounded one, so each product really is in FP8."""
    call = call(device)
    got, recipe, unrounded = (
        results(in_fp8(call)),
        results(in_fp8(call), reference.REFERENCES[call.func]),
        results(call),
    )
    for name in got.keys() - {"gradient of down_bias"}:
        assert (got[name] - recipe[name]).norm() < 0.25 * (unrounded[name] - recipe[name]).norm(), name


def test_groups_need_no_padding(device):
    ids = [[expert] for expert, size in enumerate([1, 15, 17, 130]) for _ in range(size)]
    assert_matches_reference(in_fp8(experts_call(device, ids=ids, hidden=128, intermediate=128, experts=5)))


def test_long_rows_of_the_activation(device):
    assert_matches_reference(in_fp8(experts_call(device, tokens=2, hidden=16, intermediate=2064, experts=1, top_k=1)))


@pytest.mark.parametrize(
    "activation", ["relu2", lambda pre: pre[:, ::2].tanh() * pre[:, 1::2]], ids=["ungated", "callable"]
)
def test_other_activations(device, activation):
    call = experts_call(
        device, ids=[[0, 1], [-1, 1]] * 4, experts=2, activation="swiglu" if callable(activation) else activation
    )
    assert_matches_reference(in_fp8(replace(call, activation=activation)))


@pytest.mark.parametrize("only", [0, 2, 3, 4])
def test_any_one_gradient_alone(device, only):
    call = experts_call(device, tokens=8, experts=2, trains=False)
    call.args[only].requires_grad_()
    assert_matches_reference(in_fp8(call))


def test_blocks_of_zeros_as_input_weight_and_gradient(device):
    sparse = torch.zeros(256, 256, dtype=torch.bfloat16, device=device)
    sparse[7, 7] = 1
    a, b = sparse.clone().requires_grad_(), sparse[None].clone().requires_grad_()
    c = anymoe.grouped_mm(a, b, torch.tensor([256], device=device), precision="fp8_rowwise")
    c.backward(sparse)
    assert all(torch.equal(result, sparse) for result in (c, a.grad, b.grad[0]))


def test_a_long_sum_of_like_signed_terms_keeps_growing(device):
    """One long group among many short ones: the average length tells nothing of it."""
    sizes = [2, 65_536 if device.type == "cuda" else 4100, *[0] * 30, 3]
    width = 256 if device.type == "cuda" else 16
    call = in_fp8(grouped_mm_call(device, sizes, depth=width, cols=width))
    a, b, _ = call.args
    a.detach_().fill_(1)
    call().sum().backward()
    torch.testing.assert_close(b.grad, torch.tensor(sizes).to(b)[:, None, None].expand_as(b))


@pytest.mark.gpu
@pytest.mark.parametrize("terms", [512, 4096, 65_536])
@pytest.mark.parametrize("width", [48, 128, 256])  # on Hopper, the last has a kernel of its own
@pytest.mark.parametrize("spread", [0.3, 1.5])
def test_like_signed_sums_are_within_a_hundredth_in_every_product(device, terms, width, spread):
    """fp16 keeps the results' own rounding out of it."""
    for product, (M, K, N) in enumerate([(width, terms, width), (width, width, terms), (terms, width, width)]):
        a, b, grad = (
            (spread * torch.randn(size, device=device)).exp().half() / 16 for size in [(M, K), (N, K), (M, N)]
        )
        leaves = a.requires_grad_(), b.requires_grad_()
        c = anymoe.grouped_mm(a, b.T[None], torch.tensor([M], device=device), precision="fp8_rowwise")
        exact = reference_fp8.linear(a, b)
        got, expected = ((y, *torch.autograd.grad(y, leaves, grad.to(y))) for y in (c, exact))
        assert (got[product].float() / expected[product] - 1).abs().max() < 0.01, product


def test_nan_reaches_no_other_token_and_no_other_expert(device):
    call = in_fp8(experts_call(device, ids=[[0], [1], [0], [1]], experts=2))
    call.args[0].detach()[2, 5] = torch.nan
    got = results(call)
    assert got["output 0"].isnan().any(1).tolist() == [False, False, True, False]
    assert got["gradient of 3"].isnan().flatten(1).any(1).tolist() == [True, False]


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["sm_89", "sm_120", "gfx942", "gfx1201"])
def test_other_targets_tiles_and_dialects(device, name, monkeypatch):
    from anymoe.kernels.device import assume_target, current_target

    here = current_target()
    if TARGETS[name].descriptors > here.descriptors:
        pytest.skip("this GPU has no descriptors")
    target = dataclasses.replace(
        TARGETS[name], processors=2, fp8=TARGETS[name].fp8 if device.type == "cpu" else here.fp8
    )
    monkeypatch.setattr(reference_fp8, "FN", FNUZ if target.fp8 == "e4m3fnuz" else FN)
    call = experts_call(
        device, tokens=300 if device.type == "cuda" else 70, hidden=144, intermediate=80, experts=2, top_k=1
    )
    with assume_target(target):
        assert_matches_reference(in_fp8(call))
        assert_matches_reference(functools.partial(quantize_rows, call.args[0].detach()))


@pytest.mark.kernels
def test_a_gpu_without_fp8_or_with_another_dialect_refuses(device):
    from anymoe.kernels.device import assume_target

    x = torch.ones(2, 2, device=device)
    calls = in_fp8(experts_call(device)), in_fp8(grouped_mm_call(device, [3])), functools.partial(quantize_rows, x)
    for call in calls:
        with assume_target(TARGETS["sm_80"]), pytest.raises(ValueError, match="this GPU is sm_80, which has no FP8"):
            call()
    with assume_target(TARGETS["gfx942"]), pytest.raises(TypeError, match=r"dtype is torch.float8_e4m3fn, .*fnuz"):
        quantize_rows(x, dtype=FN)


def test_bad_arguments():
    x, ends = torch.ones(4, 4), torch.tensor([4])
    q, scales = quantize_rows(x)
    for call, message in [
        (
            lambda: anymoe.grouped_mm(x, x[None], ends, precision="fp8"),
            "precision is 'fp8', but must be None or one of",
        ),
        (lambda: anymoe.nn.MoE(4, 4, 2, 1, precision="fp4"), "precision is 'fp4'"),
        (lambda: quantize_groups(x, ends, dim=2), "dim is 2, but must be 0 or 1"),
        (lambda: quantize_groups(x, ends + 1, dim=0), r"offs\[0\] is 5"),
        (lambda: quantize_groups(x, ends[:0], dim=0), "offs is empty"),
        (lambda: quantize_rows(x, dtype=torch.float8_e5m2), "dtype is torch.float8_e5m2, but on cpu must be"),
        (lambda: quantize_rows(x[0, 0]), r"x has shape \[\]"),
        (lambda: scaled_grouped_mm(x, q[None], ends, scales, scales[None]), "a has dtype torch.float32"),
        (
            lambda: scaled_grouped_mm(q, q[None], ends, scales, scales),
            r"b_scales has shape \[4\], but must be \[1, 4\]",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_the_layer_passes_its_precision_on():
    layer, x = anymoe.nn.MoE(32, 16, 4, 2, precision="fp8_rowwise"), torch.randn(9, 32)
    stacks = layer.experts.gate_up_proj, layer.experts.down_proj
    assert torch.equal(layer(x), anymoe.experts(x, *layer.router(x), *stacks, precision="fp8_rowwise"))
    assert not torch.equal(layer(x), anymoe.experts(x, *layer.router(x), *stacks))


@pytest.mark.gpu
@pytest.mark.large
def test_the_far_end_of_deepseek_v3s_rows(device):
    """[1048576, 7168] has 7.5e9 elements."""
    rows, tail = 2**20, 300
    x = torch.randn(rows, 7168, dtype=torch.bfloat16, device=device)
    ends = torch.tensor([1000, 500_000, rows - tail, rows], device=device)

    def check(got, expected):
        assert all(torch.equal(ours.float(), theirs.float()) for ours, theirs in zip(got, expected, strict=True))

    check([part[-tail:] for part in quantize_rows(x)], reference_fp8.quantize_rows(x[-tail:]))
    q, scales = quantize_groups(x, ends, dim=0)
    check([q[-tail:].T, scales[-1]], reference_fp8.quantize_rows(x[-tail:].T))
    columns = torch.tensor([100, 7168], device=device)
    q, scales = quantize_groups(x, columns, dim=1)
    check([q[-tail:], scales[:, -tail:]], reference_fp8.quantize_groups(x[-tail:], columns, dim=1))
    del q

    b = torch.randn(4, 7168, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    small = in_fp8(functools.partial(anymoe.grouped_mm, x[-tail:].requires_grad_(), b[-1:], ends[-1:] * 0 + tail))
    exact, rough = results(small, reference.grouped_mm, reference.widen), results(small, reference.grouped_mm)
    c = anymoe.grouped_mm(x.requires_grad_(), b, ends, precision="fp8_rowwise")
    upstream = torch.randn_like(c)
    upstream[-tail:] = reference.upstream(c[-tail:])
    for name, got in zip(exact, [c, *torch.autograd.grad(c, [x, b], upstream)], strict=True):
        assert_rows_close(got[-len(exact[name]) :], exact[name], rough[name], name)
