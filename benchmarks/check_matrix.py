"""anymoe's kernels on every target, at the largest models' shapes. Run it under the oldest and the newest Triton.

    python benchmarks/check_matrix.py [--target T]...

Exits with 1 on any finding but a register spill, so an unknown overflow verdict fails too.
"""

import argparse
import sys
import time
from functools import partial

from anymoe import check
from anymoe.cli.check import launch_operators
from anymoe.shapes import PRESETS

RUNS = [
    ("deepseek-v3", 131_072, "bfloat16"),
    ("llama4-maverick", 131_072, "bfloat16"),
    ("gpt-oss-20b", 512, "float32"),  # other tiles, biases, and tensors under 2 GiB, which AMD compiles differently
]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", action="append", help="default: all")
    targets, failed = parser.parse_args().target, False
    for model, tokens, dtype in RUNS:
        start = time.perf_counter()
        report = check.run(partial(launch_operators, PRESETS[model], tokens, dtype), targets)
        seconds = time.perf_counter() - start
        print(f"== {model}, {tokens:,} tokens, {dtype}: {len(report.kernels)} compilations in {seconds:.0f} s")
        print(report, flush=True)
        failed |= any(finding.kind != "spill" for finding in report.findings)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
