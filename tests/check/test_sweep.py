"""anymoe's own kernels under `anymoe check`. This file comes last, since it fills any core that is free by then."""

import json

import pytest
from check.test_command import command

from anymoe.kernels.gemm import hopper


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("job", ["sm_80", "sm_90", "sm_90 --overflow-only", "sm_100", "sm_120", "gfx942"])
def test_our_kernels_compile_and_fit_and_cannot_overflow(job):
    target, *options = job.split()
    result = command("--json", "--model", "deepseek-v3", "--tokens", 131_072, f"--target={target}", *options)
    report = json.loads(result.stdout)
    assert [finding for finding in report["findings"] if finding["kind"] != "spill"] == []
    assert result.exit_code == report["exit_code"] == 0
    assert {kernel["overflow"] for kernel in report["kernels"] if not kernel["not_applicable"]} == {"safe"}
    names = {kernel["name"] for kernel in report["kernels"]}
    own = target == "sm_90" and hopper.ENABLED
    assert {"few_tokens_kernel", "route_kernel", "attention_kernel"} <= names
    assert own or {"ragged_rows_kernel", "ragged_reduction_kernel"} <= names
    assert ("hopper_gemm_kernel" in names) == own
