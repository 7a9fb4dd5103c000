"""The norm, beyond what the table of operators covers."""

import dataclasses
import functools

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import anymoe
import reference
from calls import laid_out, map_tensors, moved, replace
from reference import assert_matches_reference, assert_rows_close, assert_same_bits, results


def norm_call(device, *shape, dtype=torch.bfloat16, weight_dtype=None, adds=True):
    tensors = [torch.randn(shape, dtype=dtype) for _ in range(1 + adds)]
    tensors.append(torch.randn(shape[-1], dtype=weight_dtype or dtype))
    function = anymoe.add_rms_norm if adds else anymoe.rms_norm
    return moved(functools.partial(function, *(tensor.requires_grad_() for tensor in tensors)), device)


class Operators(TorchDispatchMode):
    """Records every operator that runs, with its result."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen[op.name()] = op(*args, **kwargs or {})
        return self.seen[op.name()]


@pytest.mark.parametrize(("width", "adds"), [(1, True), (8192, True), (8200, True), (16_400, True), (65_536, False)])
def test_widths_on_both_sides_of_what_registers_hold(device, width, adds):
    assert_matches_reference(replace(norm_call(device, 3, width, adds=adds), eps=0.5))


@pytest.mark.parametrize("shape", [(96,), (2, 3, 96), (2, 0, 96), (1, 2, 1, 96)], ids=str)
def test_any_leading_shape(device, shape):
    assert_matches_reference(norm_call(device, *shape))


@pytest.mark.parametrize("view", [lambda t: t.transpose(0, 1), lambda t: t[:, -1], lambda t: t[0, :1].expand(4, -1)])
def test_views_of_leading_dimensions(device, view):
    call = map_tensors(norm_call(device, 2, 3, 96), lambda tensor: view(tensor) if tensor.dim() == 3 else tensor)
    assert all(result.is_contiguous() for result in assert_matches_reference(call).values())


@pytest.mark.parametrize(("dtype", "weight_dtype"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_a_weight_of_another_dtype(device, dtype, weight_dtype):
    assert_matches_reference(norm_call(device, 5, 96, dtype=dtype, weight_dtype=weight_dtype))


def test_squares_past_the_range_of_fp16(device):
    call = norm_call(device, 5, 96, dtype=torch.float16, adds=False)
    assert_matches_reference(replace(call, x=call.args[0] * 1000))


def test_zero_rows_stay_zero_and_nan_stays_in_its_row(device):
    x, weight = (tensor.detach() for tensor in norm_call(device, 3, 96, adds=False).args)
    x[0], x[1, 7] = 0, torch.nan
    y = anymoe.rms_norm(x, weight)
    assert not y[0].any()
    assert y[1].isnan().all()
    assert y[2].isfinite().all()


def test_no_eps(device):
    """The rows that fill up the last tile are zero, and must not reach the weight's gradient as NaN."""
    assert_matches_reference(replace(norm_call(device, 5, 96), eps=0))


def test_the_fused_form_normalises_the_sum_that_it_returns(device):
    x, residual, weight = norm_call(device, 5, 96).args
    y, total = anymoe.add_rms_norm(x, residual, weight)
    assert torch.equal(total, x + residual)
    assert torch.equal(y, anymoe.rms_norm(total, weight))


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["y", "total", "both"])
def test_each_output_has_a_gradient_of_its_own_or_none(device, used):
    call = norm_call(device, 5, 96, dtype=torch.float32)
    upstream = [laid_out(torch.randn(5, 96, device=device), "padded"), torch.ones((), device=device).expand(5, 96)]

    def gradients(function):
        outputs = function(*call.args)
        return torch.autograd.grad(
            [outputs[i] for i in used], call.args, [upstream[i] for i in used], allow_unused=True
        )

    got = gradients(anymoe.add_rms_norm)
    assert_close(got, gradients(reference.add_rms_norm))
    assert got[0].data_ptr() == got[1].data_ptr()


def test_gradients_that_share_a_tensor_accumulate_apart(device):
    x, residual, weight = norm_call(device, 5, 96).args
    y, total = anymoe.add_rms_norm(x, residual, weight)
    torch.autograd.backward([y, total], [torch.ones_like(y)] * 2)
    before = residual.grad.clone()
    x.sum().backward()
    assert torch.equal(residual.grad, before)


@pytest.mark.parametrize("frozen", ["x", "residual", "weight"])
def test_a_frozen_argument(device, frozen):
    call = norm_call(device, 5, 96)
    call = replace(call, **{frozen: call.args[["x", "residual", "weight"].index(frozen)].detach()})
    with Operators() as operators:
        assert_matches_reference(call)
    assert operators.seen["anymoe::rms_norm_backward"][1].numel() == (0 if frozen == "weight" else 96)


@pytest.mark.parametrize("adds", [False, True])
def test_inference_gives_the_bits_of_training_and_tracers_still_see_it(device, adds):
    call = norm_call(device, 5, 96, adds=adds)
    frozen, trained = map_tensors(call, torch.Tensor.detach), results(call)
    inferred = results(frozen)
    assert_same_bits(inferred, {name: trained[name] for name in inferred})
    with Operators() as operators:
        frozen()
    assert list(operators.seen) == [f"anymoe::{call.func.__name__}"]


def test_autocast_promotes_onto_an_fp32_residual():
    x, residual, weight = torch.randn(3, 16).bfloat16(), torch.randn(3, 16), torch.randn(16)
    with torch.autocast("cpu", torch.bfloat16):
        y, total = anymoe.add_rms_norm(x, residual, weight)
    assert torch.equal(total, x + residual)
    assert torch.equal(y, anymoe.rms_norm(total, weight))


def test_autocast_changes_nothing(device):
    call = norm_call(device, 5, 96, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        got = results(call)
    assert_same_bits(got, results(call))


@pytest.mark.kernels
@pytest.mark.parametrize("width", [96, 8208])
def test_programs_that_take_many_tiles(device, width):
    from anymoe.kernels.device import assume_target, current_target
    from anymoe.kernels.norm import tiles as norm_tiles

    rows = 11 * norm_tiles.backward_tile(current_target(), width, 6, True).rows - 1
    with assume_target(dataclasses.replace(current_target(), processors=2)):
        assert_matches_reference(norm_call(device, rows, width))


@pytest.mark.parametrize("width", [7168, 16_384])
def test_compiled_at_widths_where_inductors_own_backward_overruns_shared_memory(device, width):
    on_gpu = device.type == "cuda"
    torch.compiler.reset()
    backend = "inductor" if on_gpu else "aot_eager"
    compiled = torch.compile(anymoe.add_rms_norm, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (8, 16_384) if on_gpu else (8,):
        call = norm_call(device, tokens, width)
        assert_same_bits(assert_matches_reference(call, compiled), results(call))


def launch_wide_rows(device):
    for width in (7168, 16_384):
        x = torch.empty(2**20, width, dtype=torch.bfloat16, device=device, requires_grad=True)
        weight = x.new_empty(width, requires_grad=True)
        outputs = anymoe.add_rms_norm(x, x, weight)
        torch.autograd.grad(outputs, (x, weight), [torch.empty_like(x)] * 2)


def test_it_fits_the_gpus_with_the_least_shared_memory():
    pytest.importorskip("triton")
    report = anymoe.check.run(f"{__file__}:launch_wide_rows", ["sm_120", "gfx942"])
    assert report.ok, report
    assert {kernel.name for kernel in report.kernels} >= {"norm_kernel", "norm_sums_kernel", "norm_backward_kernel"}


@pytest.mark.gpu
def test_row_counts_add_no_compiles(device, monkeypatch):
    import triton

    compiled = []
    results(norm_call(device, 2, 96))
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"]))
    for rows in (1, 3, 16, 17, 64, 300, 20_000):
        results(norm_call(device, rows, 96))
    assert compiled == []


@pytest.mark.large
def test_a_row_stride_of_2_to_the_30(device):
    call = norm_call(device, 3, 96, adds=False)
    x = call.args[0].detach()
    far = x.new_empty_strided(x.shape, (2**30, 1)).copy_(x).requires_grad_()
    assert_same_bits(results(replace(call, x=far)), assert_matches_reference(call))


@pytest.mark.gpu
@pytest.mark.large
def test_a_million_rows_of_7168_at_the_far_end(device):
    """Only the last rows have an upstream gradient, so a small call must give the same gradient of the weight."""
    x, _, weight = norm_call(device, 300, 7168).args
    small = functools.partial(anymoe.add_rms_norm, x, x, weight)
    exact, rough = results(small, reference.add_rms_norm, torch.Tensor.double), results(small, reference.add_rms_norm)

    def extended(tail, fill):
        whole = tail.new_full((2**20, 7168), fill)
        whole[-len(tail) :] = tail.detach()
        return whole

    whole = extended(x, 1)  # also the residual, since each such tensor takes 14 GiB and 80 GB must do
    inputs = [whole.detach().requires_grad_(), whole.detach().requires_grad_(), weight]
    outputs = anymoe.add_rms_norm(*inputs)
    grads = torch.autograd.grad(outputs, inputs, [extended(reference.upstream(x), 0)] * 2)
    got = [tensor.detach() for tensor in (*outputs, *grads)]
    for name, tensor in zip(exact, got, strict=True):
        assert_rows_close(tensor[-len(exact[name]) :], exact[name], rough[name], name)
    assert not any(rows.any() for rows in got[2][:-300].split(2**16))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x is a list, but must be a tensor"),
        ({"x": torch.ones(())}, ValueError, r"x has shape \[\], but must be \[H\]"),
        ({"x": torch.ones(2, 8).double()}, TypeError, "x has dtype torch.float64"),
        ({"x": torch.ones(2, 0)}, ValueError, "x has a last dimension of 0, but must have one from 1 to 65536"),
        ({"x": torch.ones(2, 65_537)}, ValueError, "x has a last dimension of 65537"),
        ({"residual": torch.ones(8)}, ValueError, r"residual has shape \[8\], but must be \[2, 8\]"),
        ({"residual": torch.ones(2, 8).half()}, TypeError, "residual has dtype torch.float16, but must have torch.f"),
        ({"residual": None}, TypeError, "residual is a NoneType"),
        ({"weight": torch.ones(7)}, ValueError, r"weight has shape \[7\], but must be \[8\]"),
        ({"weight": torch.ones(8, device="meta")}, ValueError, "weight is on meta, but must be on cpu"),
        ({"eps": -1.0}, ValueError, "eps is -1.0, but must be"),
        ({"eps": torch.nan}, ValueError, "eps is nan"),
        ({"eps": None}, TypeError, "eps is a NoneType, but must be a number"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        replace(norm_call("cpu", 2, 8, dtype=torch.float32), **change)()
