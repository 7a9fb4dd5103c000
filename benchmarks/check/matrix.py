"""anymoe's kernels on every target, at the largest models' shapes. Run it under the oldest and the newest Triton.

    python benchmarks/check/matrix.py [--target T]...

Exits with 1 on any finding but a register spill, an emulated dot, or a known fault on a target other than sm_90. So an
unknown overflow verdict fails too. A target takes 4 to 16 minutes of one core, and all cores are used.
"""

import argparse
import sys
import time

import torch
import triton

from anymoe import check
from anymoe.catalog.operators import OPERATORS
from anymoe.cli.check import launch_operators
from anymoe.formats import pack
from anymoe.formats.codes import FORMATS
from anymoe.kernels.device import current_target
from anymoe.ops.linear import packed_linear
from anymoe.shapes import PRESETS
from anymoe.targets import TARGETS


def launch_qwen(device):
    """Its experts are narrow enough for the gathers and for the kernels of one token, unlike those below."""
    y = OPERATORS["experts"].build(PRESETS["qwen3-30b"], 163_840, torch.bfloat16, device)()
    y.backward(torch.empty_like(y))
    OPERATORS["experts_one_token"].build(PRESETS["qwen3-30b"], 1, torch.bfloat16, device)()
    launch_packed(device)
    if not (fp8 := OPERATORS["experts_fp8"]).refuses(current_target()):  # with groups short enough for stripes
        y = fp8.build(PRESETS["qwen3-30b"], 16_384, torch.bfloat16, device)()
        y.backward(torch.empty_like(y))


@torch.no_grad()
def launch_packed(device):
    """Packed experts take taller tiles as their rows grow. The table's entries reach only the shortest."""
    for format in FORMATS:
        for tokens in (128, 256, 1024):
            call = OPERATORS[f"experts_{format}"].build(PRESETS["qwen3-30b"], tokens, torch.bfloat16, device)
            call()
        x, dense = call.args[0], pack(torch.empty(1, 4096, 2048, dtype=torch.bfloat16, device=device), format)
        packed_linear(x[:1], dense)
        packed_linear(x[:128], dense)


SIZES = [
    ("deepseek-v3", 131_072, "bfloat16"),
    ("llama4-maverick", 131_072, "bfloat16"),
    ("gpt-oss-20b", 512, "float32"),  # other tiles, biases, and tensors under 2 GiB, which AMD compiles differently
]


def launch_all(device):
    """In one check, so that a kernel that several shapes share is compiled once."""
    for model, tokens, dtype in SIZES:
        launch_operators(PRESETS[model], tokens, dtype, device)
    launch_qwen(device)


def tolerated(finding):
    return finding.kind in ("spill", "emulated") or (finding.kind == "known-fault" and finding.target != "sm_90")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", action="append", help="default: all")
    known = [name for name, target in TARGETS.items() if not target.too_old(triton.__version__)]
    failed = False
    for target in parser.parse_args().target or known:
        start = time.perf_counter()
        report = check.run(launch_all, target)
        seconds = time.perf_counter() - start
        print(f"== {target}: {len(report.kernels)} compilations in {seconds:.0f} s")
        print(report, flush=True)
        failed |= not all(map(tolerated, report.findings))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
