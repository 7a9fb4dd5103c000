"""Tiles that the checker's test at DeepSeek-V3's size does not reach, on the targets with the least shared memory."""

import pytest
import torch

import anymoe
from anymoe.catalog.operators import OPERATORS
from anymoe.shapes import Shape

hopper = pytest.importorskip("anymoe.kernels.gemm.hopper")


def launch_small(device):
    """Few rows and short tiles; then fp32, and an odd width, which takes the pointer path on every target."""
    cases = [("experts_prefill", 512, 1, torch.bfloat16), ("experts_prefill", 512, 64, torch.bfloat16)]
    cases += [("experts_fp8", 512, 64, torch.bfloat16), ("grouped_mm", 512, 4096, torch.float32)]
    for name, width, tokens, dtype in [*cases, ("grouped_mm", 501, 4096, torch.bfloat16)]:
        y = OPERATORS[name].build(Shape(width, width, 8, 2), tokens, dtype, device)()
        if y.requires_grad:
            y.backward(torch.empty_like(y))


def launch_step(device):
    y = OPERATORS["experts"].build(Shape(7168, 2048, 256, 8), 37_450, torch.bfloat16, device)()
    y.backward(torch.empty_like(y))


def launch_narrow(device):
    """Experts narrow enough for Hopper to gather their tokens, and for the kernels of one token."""
    for name in ("experts_one_token", "experts"):
        y = OPERATORS[name].build(Shape(7168, 256, 256, 8), 400_000, torch.bfloat16, device)()
    y.backward(torch.empty_like(y))


@pytest.mark.exhaustive
def test_narrow_experts_fit_and_cannot_overflow():
    report = anymoe.check.run(launch_narrow, "sm_90")
    assert [finding for finding in report.findings if finding.kind != "spill"] == [], str(report)
    names = {kernel.name for kernel in report.kernels}
    assert {"one_token_up_kernel", "one_token_down_kernel"} <= names
    assert ("spread_kernel" not in names) == hopper.ENABLED


@pytest.mark.exhaustive
def test_small_problems_and_other_load_paths_fit():
    report = anymoe.check.run(launch_small, ["sm_120", "gfx942"])
    assert report.ok, str(report)


@pytest.mark.exhaustive
def test_64_bit_addressing_costs_no_spills():
    report = anymoe.check.run(launch_step, ["sm_89", "sm_120"], strict=True)
    assert report.ok, str(report)
