"""anymoe's training step in bf16 and in FP8, beside the cuBLAS bound. It needs no other library.

python benchmarks/ops/step.py [--out FILE] [--model mixtral]...
"""

import json
from functools import partial
from pathlib import Path

import torch
import typer

import anymoe
from anymoe.bench.measure import describe, in_turns, training_step, worst_row
from problems import TOKENS, build, cublas_bound


def measure(call):
    upstream = torch.randn_like(call.args[0])
    work = {
        name: training_step(partial(anymoe.experts, precision=precision), call, upstream)
        for name, precision in (("bf16", None), ("fp8_rowwise", "fp8_rowwise"))
    }
    if not max(map(worst_row, work["fp8_rowwise"](), work["bf16"]())) < 0.3:
        raise SystemExit("FP8's results differ from bf16's")
    times = in_turns(work | {"cuBLAS bound": cublas_bound(call)}, upstream.device, 400, rounds=5)
    return {name: round(ms, 3) for name, ms in times.items()}


def main(out: Path | None = None, model: list[str] = [*TOKENS]):  # noqa: B006
    rows = {}
    for name in model:
        rows[name] = measure(build(name))
        print(name, rows[name], flush=True)
    if out:
        out.write_text(json.dumps({**describe(torch.device("cuda")), "step_ms": rows}, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
