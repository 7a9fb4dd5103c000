"""The checker on other projects' releases: a known fault must be found before its fix, and be gone after it.

    python benchmarks/check/releases.py FOLDER [WORD]...

Each release is installed into its own subfolder of FOLDER, without dependencies, unless it is there already. WORDs
choose cases by name. Every autotuner config is compiled, so the Liger MoE cases take minutes on few cores.
"""

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch

from anymoe import check

BF16 = torch.bfloat16


def group_scales(rows, device):
    from torchao.prototype.moe_training.kernels import jagged_float8_scales as kernels

    x = torch.empty(rows, 7168, dtype=BF16, device=device)
    kernels.triton_fp8_per_group_colwise_scales(x, torch.empty(32, dtype=torch.int32, device=device))


def torchao_moe(device):
    """The FP8 quantizers of MoE training, at DeepSeek-V3's widths and 16,384 rows."""
    from torchao.prototype.moe_training.kernels import float8_rowwise as stacks
    from torchao.prototype.moe_training.kernels import jagged_float8_scales as groups

    x = torch.empty(16384, 7168, dtype=BF16, device=device)
    weights = torch.empty(32, 2048, 7168, dtype=BF16, device=device).mT
    few, many = (torch.empty(count, dtype=torch.int32, device=device) for count in (4, 32))
    groups.triton_fp8_per_group_rowwise_scales(x.T, many)
    groups.triton_fp8_per_group_colwise_scales(x, few)
    groups.triton_fp8_per_group_colwise_scales(x, many)  # short groups take another kernel
    groups.triton_fp8_per_group_colwise_scales_dual(x, x[:, :2048].contiguous(), many)
    stacks.triton_fp8_rowwise_3d_transpose_rhs(weights)
    stacks.triton_fp8_rowwise_3d_transpose_rhs_fused_reduction(weights)
    stacks.triton_fp8_colwise_3d_scale_and_cast(weights)
    stacks.triton_fp8_rowwise_2d_scale_and_cast(x)


def parameter(*size, device):
    return torch.empty(size, dtype=BF16, device=device, requires_grad=True)


def liger_moe(tokens, top_k, experts, hidden, intermediate, device):
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    y = LigerFusedMoEFunction.apply(
        parameter(tokens, hidden, device=device),
        parameter(experts, 2 * intermediate, hidden, device=device),
        parameter(experts, hidden, intermediate, device=device),
        torch.empty(tokens, top_k, dtype=torch.int32, device=device),
        parameter(tokens, top_k, device=device),
    )
    y.backward(torch.empty_like(y))


def liger_norms(device):
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    for rows, width in ((16384, 7168), (131072, 128)):  # narrow rows take other kernels
        x, residual = parameter(rows, width, device=device), parameter(rows, width, device=device)
        weight, bias = parameter(width, device=device), parameter(width, device=device)
        outputs = [
            LigerRMSNormFunction.apply(x, weight, 1e-6),
            LigerLayerNormFunction.apply(x, weight, bias, 1e-6),
            *LigerFusedAddRMSNormFunction.apply(x, residual, weight, 1e-6),
        ]
        torch.autograd.backward(outputs, [torch.empty_like(y) for y in outputs])


LONG_MOE = partial(liger_moe, 140_000, 8, 16, 512, 1024)
CASES = [  # name, release, function, target, and the kinds of error that it must show
    ("group-scales", "torchao==0.16.0", partial(group_scales, 1_048_576), "gfx942", {"overflow", "argument"}),
    ("group-scales", "torchao==0.17.0", partial(group_scales, 1_048_576), "gfx942", set()),
    ("group-scales-short", "torchao==0.16.0", partial(group_scales, 16_384), "gfx942", set()),
    ("quantizers", "torchao==0.18.0", torchao_moe, "sm_90", set()),
    ("moe-long", "liger-kernel==0.8.0", LONG_MOE, "sm_90", {"overflow"}),
    ("moe-long", "liger-kernel==0.8.7", LONG_MOE, "sm_90", set()),
    ("moe-qwen3", "liger-kernel==0.8.7", partial(liger_moe, 8192, 8, 128, 2048, 768), "sm_90", set()),
    ("norms", "liger-kernel==0.8.7", liger_norms, "sm_90", set()),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--verbose", action="store_true", help="print each whole report")
    args = parser.parse_args()
    cases = [case for case in CASES if all(word in f"{case[0]} {case[1]}" for word in args.words)]
    if not cases:
        parser.error("no case has all of those words in its name")
    wrong = 0
    for name, release, function, target, expected in cases:
        folder = os.fspath((args.folder / release).resolve())
        if not os.path.isdir(folder):
            subprocess.run(
                [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, release], check=True
            )
        sys.path.insert(0, folder)  # the checking process inherits the path
        start = time.perf_counter()
        report = check.run(function, target)
        sys.path.remove(folder)
        errors = {finding.kind for finding in report.findings if finding.severity != "warning"}
        names = {kind: {x.name for x in report.kernels if x.overflow == kind} for kind in ("overflow", "unknown")}
        print(
            f"{'ok' if errors == expected else 'WRONG':5} {release} {name}, {target}, Triton {report.triton_version}: "
            f"{len({x.name for x in report.kernels})} kernels in {len(report.kernels)} forms, "
            f"{len(names['overflow'])} overflow, {len(names['unknown'])} unknown; "
            f"errors: {', '.join(sorted(errors)) or 'none'}; {time.perf_counter() - start:.0f} s",
            flush=True,
        )
        if args.verbose or errors != expected:
            print(report)
        wrong += errors != expected
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
