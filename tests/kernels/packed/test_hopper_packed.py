"""Hopper's own packed GEMM. No interpreter runs it, so without that GPU only the checker's tests reach it."""

import dataclasses

import pytest
import torch

from anymoe.formats import pack
from anymoe.formats.codes import FORMATS
from calls import experts_call, random_int4, replace, with_adapters
from reference import assert_matches_reference, assert_same_bits, poisoned, results

pytest.importorskip("triton")

from anymoe.kernels.device import assume_target, current_target
from anymoe.kernels.gemm.choose import on_hopper
from anymoe.kernels.launch import plan

pytestmark = pytest.mark.gpu
TALL = [0, 1, 31, 32, 33, 0, 0, 64, 65, 127, 128, 129, 700, 161, 0]  # tiles of 128 rows, 64 and 32
SHORT = [0, 1, 16, 17, 0, 32, 33, 64, 65, 3, 130, 0]  # of 64, 32 and 16


@pytest.fixture(autouse=True)
def forms(monkeypatch):
    """What each launch of the kernel was for. Three programs take many tiles each."""
    if not on_hopper(torch.bfloat16, 1024, 1024):
        pytest.skip("needs a Hopper GPU, and a Triton that its kernels know")
    seen = []

    def entry_point(compiled, real=plan.entry_point):
        run, fixed = real(compiled)
        if compiled.name != "hopper_packed_kernel":
            return run, fixed
        return lambda *arguments: (seen.append(arguments[-3]), run(*arguments)), fixed

    monkeypatch.setattr(plan, "entry_point", entry_point)
    with assume_target(dataclasses.replace(current_target(), processors=3)):
        yield seen


def packed_call(device, packer, sizes=TALL, dtype=torch.bfloat16, **options):
    """The widths end inside a tile and inside a stage, and some slots are skipped."""
    ids = torch.arange(-1, len(sizes)).repeat_interleave(torch.tensor([9, *sizes]))
    options = {"hidden": 448, "intermediate": 192, "ids": ids[torch.randperm(len(ids))].view(-1, 2), **options}
    call = experts_call(device, dtype, **{"experts": len(sizes), **options})
    gate_up, down = (pack(stack, packer) if isinstance(packer, str) else packer(stack) for stack in call.args[3:])
    return replace(call, gate_up=gate_up, down=down)


@pytest.mark.parametrize("format", FORMATS)
def test_tall_tiles_in_both_directions(device, forms, format):
    assert_matches_reference(packed_call(device, format))
    assert [(form.rows, form.across) for form in forms] == [(128, False)] * 2 + [(128, True)] * 2


@pytest.mark.parametrize("format", ["nvfp4", "int4", "fp8_block"])
def test_short_tiles(device, forms, format):
    assert_matches_reference(packed_call(device, format, SHORT, trains=format == "nvfp4"))
    assert {form.rows for form in forms} == {64}


@pytest.mark.parametrize(
    ("group", "scale_dtype", "dtype"),
    [(64, torch.float16, torch.float16), (128, torch.float16, torch.bfloat16), (32, torch.float32, torch.float16)],
)
def test_int4_with_zero_points(device, forms, group, scale_dtype, dtype):
    call = packed_call(device, lambda w: random_int4(w, group, scale_dtype), dtype=dtype, hidden=384, intermediate=256)
    assert_matches_reference(call)
    assert len(forms) == 4


@pytest.mark.parametrize("sizes", [SHORT, TALL], ids=["short", "tall"])
@pytest.mark.parametrize(("intermediate", "launches"), [(64, 2), (128, 3), (256, 4), (320, 4)])
def test_sums_of_few_stages_with_idle_programs(device, forms, sizes, intermediate, launches):
    with assume_target(dataclasses.replace(current_target(), processors=100)):
        assert_matches_reference(packed_call(device, "nvfp4", sizes, hidden=256, intermediate=intermediate))
    assert len(forms) == launches


def test_the_portable_decoder(device, forms):
    assert_matches_reference(packed_call(device, "nvfp4", dtype=torch.float16))
    assert len(forms) == 4


@pytest.mark.parametrize(
    ("format", "rank", "options"),
    [
        ("nvfp4", 8, {}),
        ("mxfp4", 40, {"activation": "gpt_oss", "interleaved": True, "biased": True}),
        ("fp8_block", 16, {"activation": "relu2", "biased": True}),
    ],
)
def test_adapters_biases_and_activations(device, forms, format, rank, options):
    assert_matches_reference(with_adapters(packed_call(device, format, **options), rank))
    assert [form.rank for form in forms] == [-(-rank // 16) * 16] * 4


def test_the_result_is_shuffled_for_a_reader_of_another_format(device, forms):
    formats = iter(["mxfp8", "int4"])
    assert_matches_reference(packed_call(device, lambda w: pack(w, next(formats)), trains=False))
    assert [form.shuffles for form in forms] == [4, 0]


def test_nan_stays_with_its_token(device, forms):
    call = packed_call(device, "nvfp4")
    token = int((call.args[1] >= 0).all(1).nonzero()[0])
    call.args[0].detach()[token] = torch.nan
    got = results(call)
    assert forms
    for name in ("output 0", "gradient of 0"):
        assert got[name].isnan().any(1).nonzero().tolist() == [[token]]


@pytest.mark.parametrize(("format", "tokens"), [("nvfp4", 4096), ("int4", 128), ("fp8_block", 1024)])
def test_any_number_of_programs_gives_the_same_bits_every_run(device, forms, format, tokens):
    """A missing barrier would show here, where every processor is busy and the timing differs."""
    sizes = {"tokens": tokens, "hidden": 1024, "intermediate": 768, "experts": 32, "top_k": 4, "ids": None}
    call = with_adapters(packed_call(device, format, **sizes), 16)
    first = assert_matches_reference(call)
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    with assume_target(dataclasses.replace(current_target(), processors=processors)), poisoned():
        for _ in range(20):
            assert_same_bits(first, results(call))
    assert {form.programs for form in forms} == {3, processors}
