"""Hopper's own GEMMs. No interpreter runs them, so without that GPU only the checker's tests reach them."""

import dataclasses
import functools

import pytest
import torch

import anymoe
from anymoe.activation import NAMED
from anymoe.bench.measure import graphed, training_step
from calls import experts_call, grouped_mm_call, laid_out, replace, with_adapters, with_layouts
from reference import assert_matches_reference, assert_same_bits, poisoned, results

pytest.importorskip("triton")

from anymoe.kernels.device import assume_target, current_target
from anymoe.kernels.gemm import hopper
from anymoe.kernels.gemm.choose import on_hopper
from anymoe.kernels.launch import plan
from anymoe.ops.backend import forget_plans

pytestmark = pytest.mark.gpu
NARROW = {"hidden": 272, "intermediate": 144, "experts": 3, "top_k": 3, "tokens": 300}  # the tokens are gathered
EDGES = [0, 1, 63, 64, 65, 0, 0, 127, 128, 129, 1200, 192, 257, 0]


@pytest.fixture(autouse=True)
def forms(monkeypatch):
    """What each launch of the kernel was for. Three programs take many tiles each."""
    if not on_hopper(torch.bfloat16, 1024, 1024):
        pytest.skip("needs a Hopper GPU, and a Triton that its kernels know")
    from anymoe.kernels.gemm.hopper import backward, fp8, gemm, tiles

    seen, own = [], (gemm.hopper_gemm_kernel, backward.hopper_backward_kernel, fp8.hopper_fp8_kernel)

    def entry_point(compiled, real=plan.entry_point):
        run, fixed = real(compiled)
        if compiled.name not in [kernel.__name__ for kernel in own]:
            return run, fixed
        return lambda *arguments: (seen.append(arguments[-2]), run(*arguments)), fixed

    monkeypatch.setattr(tiles, "DRAWN", 0)
    monkeypatch.setattr(plan, "entry_point", entry_point)
    with assume_target(dataclasses.replace(current_target(), processors=3)):
        yield seen


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("depth", "cols"), [(8, 136), (136, 392), (584, 520)])
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "padded"])
def test_groups_that_end_anywhere_in_a_tile(device, forms, dtype, depth, cols, layout):
    call = grouped_mm_call(device, EDGES, dtype, rows=sum(EDGES) + 70, depth=depth, cols=cols)
    assert_matches_reference(replace(call, b=laid_out(call.args[1], layout)))
    assert len(forms) == (3 if depth > 128 else 1)


@pytest.mark.parametrize(("depth", "cols"), [(16, 144), (144, 400), (784, 528)])
def test_fp8_groups_that_end_anywhere_in_a_tile(device, forms, depth, cols):
    call = grouped_mm_call(device, EDGES, rows=sum(EDGES) + 70, depth=depth, cols=cols)
    assert_matches_reference(replace(call, precision="fp8_rowwise"))
    assert len(forms) == (3 if depth > 128 else 1)


@pytest.mark.parametrize(
    "options", [{}, {"biased": True, "dtype": torch.float16}, {"activation": "relu2"}, {"trains": False}], ids=str
)
def test_an_fp8_step(device, forms, options):
    call = experts_call(device, **NARROW | options | {"ids": torch.randint(-1, 4, (300, 3))})
    assert_matches_reference(replace(call, precision="fp8_rowwise"))
    assert len(forms) == (6 if options.get("trains", True) else 2)


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("activation", [*NAMED, anymoe.Activation(limit=0.5)], ids=lambda form: str(form)[:40])
def test_activations(device, forms, activation, trains):
    assert_matches_reference(experts_call(device, activation=activation, trains=trains, **NARROW))
    assert len(forms) == (6 if trains else 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "padded"])
@pytest.mark.parametrize(("intermediate", "gathers"), [(144, "a a a b"), (1552, "")], ids=["gathered", "copied"])
def test_a_step_with_skipped_slots(device, forms, dtype, layout, intermediate, gathers):
    sizes = NARROW | {"intermediate": intermediate, "ids": torch.randint(-1, 4, (300, 3))}
    assert_matches_reference(with_layouts(experts_call(device, dtype, **sizes), lambda: layout))
    assert len(forms) == 6
    assert [form.gathers for form in forms if form.gathers] == gathers.split()


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("interleaved", "transposed"), [(False, False), (False, True), (True, False), (True, True)])
def test_weight_layouts(device, forms, interleaved, transposed, biased):
    assert_matches_reference(
        experts_call(device, interleaved=interleaved, transposed=transposed, biased=biased, **NARROW)
    )
    assert len(forms) == (5 if interleaved or transposed else 6)


@pytest.mark.parametrize(("rank", "intermediate"), [(4, 144), (72, 1552)], ids=["gathered", "copied"])
@pytest.mark.parametrize("transposed", [False, True])
def test_adapters_are_further_steps(device, forms, rank, intermediate, transposed):
    sizes = NARROW | {"intermediate": intermediate, "ids": torch.randint(-1, 4, (300, 3))}
    assert_matches_reference(with_adapters(experts_call(device, transposed=transposed, biased=True, **sizes), rank))
    assert [form.further for form in forms] == [-(-rank // 64)] * (4 - transposed)


@pytest.mark.parametrize(("intermediate", "fused"), [(144, True), (528, True), (152, False)])
def test_the_activations_backward_for_groups_that_end_anywhere_in_a_tile(device, forms, intermediate, fused):
    ids = torch.arange(len(EDGES)).repeat_interleave(torch.tensor(EDGES))
    ids = torch.cat([ids, torch.full((70,), -1)])[torch.randperm(len(ids) + 70), None]
    call = experts_call(device, hidden=272, intermediate=intermediate, experts=len(EDGES), ids=ids, biased=True)
    assert_matches_reference(call)
    assert [form.stages for form in forms].count(3) == fused


def test_bands_of_tiles_cover_a_long_group(device, forms):
    """24 rows of tiles are two even bands, and 41 are three, of which the last is short."""
    counts = [23 * 128, 24 * 128 - 5, 40 * 128 + 1]
    assert_matches_reference(grouped_mm_call(device, counts, rows=sum(counts), depth=136, cols=520))
    assert len(forms) == 3


def test_a_gradient_whose_rows_are_one_row(device, forms):
    call = experts_call(device, **NARROW)
    leaves, y = [tensor for tensor in call.args if tensor.requires_grad], call()
    expanded = torch.randn_like(y[0]).expand_as(y)
    grads = [torch.autograd.grad(y, leaves, grad, retain_graph=True) for grad in (expanded, expanded.contiguous())]
    assert_same_bits(*(dict(enumerate(each)) for each in grads))
    assert len(forms) == 2 + 2 * 4


def test_buffers_cut_short_of_the_skipped_slots(device, forms):
    call = experts_call(device, **NARROW)
    call.args[1][:, 1] = -1
    assert_matches_reference(call, functools.partial(anymoe.experts, _rows=610))
    assert any(form.gathers for form in forms)


def test_nan_stays_with_its_token_and_its_expert(device, forms):
    call = experts_call(device, **NARROW | {"experts": 4, "ids": [[0]] * 129 + [[2]] * 200 + [[3]] * 70})
    clean = results(call)
    call.args[0].detach()[129] = torch.nan  # the first row of expert 2, and so in the tiles of expert 0
    for stack in call.args[3:]:
        stack.detach()[1] = torch.nan
    got = results(call)
    assert forms
    assert got["output 0"].isnan().any(1).nonzero().tolist() == [[129]]
    for name in ("gradient of 3", "gradient of 4"):
        assert torch.equal(got[name][[0, 1, 3]], clean[name][[0, 1, 3]])


@pytest.mark.parametrize(
    ("intermediate", "precision"), [(256, None), (1664, None), (640, "fp8_rowwise")], ids=["gathered", "copied", "fp8"]
)
def test_any_number_of_programs_gives_the_same_bits_every_run(device, forms, intermediate, precision, monkeypatch):
    """A missing barrier would show here, where every processor is busy and the timing differs."""
    call = experts_call(device, tokens=8192, hidden=1024, intermediate=intermediate, experts=16, top_k=4)
    call = replace(call, precision=precision)
    first = assert_matches_reference(call)
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    with assume_target(dataclasses.replace(current_target(), processors=processors)), poisoned():
        for drawn in (0, 2**62):  # and then in fixed turns
            monkeypatch.setattr("anymoe.kernels.gemm.hopper.tiles.DRAWN", drawn)
            forget_plans()
            for _ in range(20):
                assert_same_bits(first, results(call))
    assert {form.programs for form in forms} == {3, processors}


def test_each_replay_of_a_graph_draws_its_tiles_anew(device, forms):
    call = experts_call(device, **NARROW)
    step, captured = training_step(call.func, call, torch.randn_like(call.args[0])), []
    expected = step()
    replay = graphed(lambda: captured.append(step()))
    for _ in range(2):
        for tensor in captured[-1]:
            tensor.fill_(torch.nan)
        replay()
        assert_same_bits(dict(enumerate(expected)), dict(enumerate(captured[-1])))


def test_an_unknown_triton_gets_the_portable_kernels(device, forms, monkeypatch):
    monkeypatch.setattr(hopper, "ENABLED", False)
    assert_matches_reference(experts_call(device, **NARROW))
    assert forms == []
