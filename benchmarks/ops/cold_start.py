"""Time the first training step from an empty Triton cache, and count the compiles that other token counts add.

python benchmarks/ops/cold_start.py [--out FILE]
"""

import json
import os
import tempfile
import time
from pathlib import Path

import torch
import triton
import typer

from anymoe.bench.measure import describe
from anymoe.catalog.operators import OPERATORS
from anymoe.shapes import PRESETS


def main(out: Path | None = None):
    compiled = []
    triton.knobs.runtime.jit_post_compile_hook = lambda **event: compiled.append(event["fn"].name)
    call = OPERATORS["experts"].build(PRESETS["qwen3-30b"], 16_384, torch.bfloat16, "cuda")

    def step(tokens):
        y = call.func(*(tensor[:tokens] for tensor in call.args[:3]), *call.args[3:])
        if y.requires_grad:
            y.backward(torch.ones_like(y))
        torch.cuda.synchronize()

    torch.cuda.synchronize()
    start = time.perf_counter()
    step(16_384)
    report = {"first_step_s": round(time.perf_counter() - start, 1), "compiles": {"first step": len(compiled)}}
    for trains in (True, False):
        compiled.clear()
        with torch.set_grad_enabled(trains):
            for tokens in range(1, 301):
                step(tokens)
        report["compiles"][f"1 to 300 tokens, {'training' if trains else 'inference'}"] = len(compiled)
    print(report)
    if out:
        out.write_text(json.dumps(describe(torch.device("cuda")) | {"cores": os.cpu_count()} | report) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        typer.run(main)
