"""Tokens/s and peak memory of `anymoe generate`, on Qwen3-30B-A3B at full size with random NVFP4 experts.

    python benchmarks/models/generate.py [--tiny]

One prompt of 128 tokens gets 256 greedy ones. The rate is over the whole answer, and the median of three.
"""

import json
import statistics
import sys
import time

import torch

from anymoe.models.generate.job import Answer, Job
from anymoe.models.generate.runner import open_runner
from random_models import GPU, QWEN3_30B, TINY, packed_model

model = packed_model(TINY if "--tiny" in sys.argv else QWEN3_30B, "nvfp4")
runner, seconds = open_runner(model, 128 + 256, serving=False), []
for _ in range(4):
    start = time.perf_counter()
    runner.add(answer := Answer(Job(torch.randint(model.config.vocab_size, (128,)).tolist(), 256)))
    while runner.busy:
        runner.step()
    seconds.append(time.perf_counter() - start)
    assert len(answer.tokens) == 128 + 256
figures = {"device": torch.cuda.get_device_name() if GPU else "cpu"}
figures["tokens_per_second"] = round(256 / statistics.median(seconds[1:]), 1)
print(json.dumps(figures | {"peak_reserved_gb": round(torch.cuda.max_memory_reserved() / 1e9, 2)}))
