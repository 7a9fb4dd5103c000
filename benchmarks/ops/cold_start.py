"""Time the first training step from an empty Triton cache, and count the compiles that other token counts add.

python benchmarks/ops/cold_start.py
"""

import os
import tempfile
import time

import torch
import triton

from anymoe.catalog.operators import OPERATORS
from anymoe.shapes import PRESETS


def main():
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
    print(f"first step: {time.perf_counter() - start:.1f} s, {len(compiled)} compiles", flush=True)
    for trains in (True, False):
        compiled.clear()
        with torch.set_grad_enabled(trains):
            for tokens in range(1, 301):
                step(tokens)
        print(f"1 to 300 tokens, {'training' if trains else 'inference'}: {len(compiled)} more compiles {compiled}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        main()
