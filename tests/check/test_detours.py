"""Ways round the analysis: through floats, through a question about the device, and through a rounded size."""

import pytest
import torch

from anymoe import check

pytest.importorskip("triton")

import triton
import triton.language as tl


@triton.jit
def shares(x, width, parts):
    tl.store(x + tl.ceil(tl.program_id(0) * width / parts).to(tl.int64), 0)


@triton.jit
def noise(x):
    tl.store(x + tl.program_id(0), (tl.program_id(0) * 1103515245).to(tl.float32))


def test_a_wrap_is_followed_through_floats_but_only_to_an_address(problems):
    x = torch.empty(2**32, device="meta")
    assert problems(shares, (2**20,), x, 4096, 3)
    assert not problems(shares, (2**19,), x, 4096, 3)
    assert not problems(noise, (2**20,), x)


def launch(device):
    x = torch.empty(2**20, 4096, device=device)
    on_gpu = {
        "type": "cuda" in x.type(),
        "storage": x.untyped_storage().device.type == "cuda",
        "module": torch.get_device_module() is torch.cuda,
        "accelerator": torch.accelerator.is_available() and torch.accelerator.current_accelerator().type == "cuda",
    }
    grids = {name: len(x) if answer else 1 for name, answer in on_gpu.items()}
    for name, programs in {**grids, "rounded": triton.cdiv(x.new_empty((), dtype=torch.int32).item(), 4096)}.items():

        def fill(x):
            tl.store(x + tl.program_id(0) * 4096, 0)

        fill.__name__ = name
        triton.jit(fill)[(programs,)](x)


@pytest.mark.exhaustive
def test_launchers_cannot_tell_that_the_gpu_is_absent():
    report = check.run(launch, ["sm_90", "sm_110"], overflow_only=True)
    verdicts = {kernel.name: kernel.overflow for kernel in report.kernels}
    assert verdicts == {**dict.fromkeys(("type", "storage", "module", "accelerator"), "overflow"), "rounded": "unknown"}
    too_old = [finding.target for finding in report.findings if "must be 3.7 or later" in finding.message]
    assert too_old == ["sm_110"] * triton.__version__.startswith("3.6")
