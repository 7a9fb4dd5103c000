"""Tokens/s and peak memory of `anymoe generate`, on Qwen3-30B-A3B at full size with random NVFP4 experts.

    python benchmarks/models/generate.py [--tiny] [--out FILE]

One prompt of 128 tokens gets 256 greedy ones. The rate is over the whole answer, and the median of three.
"""

import json
import statistics
import time
from pathlib import Path

import torch
import typer

from anymoe.bench.measure import describe
from anymoe.models.generate.job import Answer, Job
from anymoe.models.generate.runner import open_runner
from random_models import DEVICE, QWEN3_30B, TINY, packed_model


def main(tiny: bool = False, out: Path | None = None):
    model = packed_model(TINY if tiny else QWEN3_30B, "nvfp4")
    runner, seconds = open_runner(model, 128 + 256, serving=False), []
    for _ in range(4):
        start = time.perf_counter()
        runner.add(answer := Answer(Job(torch.randint(model.config.vocab_size, (128,)).tolist(), 256)))
        while runner.busy:
            runner.step()
        seconds.append(time.perf_counter() - start)
        assert len(answer.tokens) == 128 + 256
    report = describe(DEVICE) | {"tokens_per_second": round(256 / statistics.median(seconds[1:]), 1)}
    print(text := json.dumps(report | {"peak_reserved_gb": round(torch.cuda.max_memory_reserved() / 1e9, 2)}))
    if out:
        out.write_text(text + "\n")


if __name__ == "__main__":
    typer.run(main)
