"""Peak memory and speed of training adapters on Qwen3-30B-A3B at full size, with random NVFP4 experts.

    python benchmarks/models/finetune.py [--rank 4] [--tokens 1024] [--out benchmarks/data/finetune.json]

One sequence a step, with AdamW on bf16 adapters and gradient checkpointing. The same batch is repeated, so its loss
must fall.
"""

import argparse
import json
import time
from pathlib import Path

import torch

import anymoe
from anymoe.bench.measure import describe
from generate import DEVICE, QWEN3_30B, packed_model

STEPS = 4


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rank", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = packed_model(QWEN3_30B, "nvfp4").train()
    anymoe.nn.add_adapters(model, arguments.rank, dtype=torch.bfloat16)
    model.gradient_checkpointing_enable()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-3, fused=True)
    ids = torch.randint(model.config.vocab_size, (1, arguments.tokens), device=DEVICE)

    losses = []
    for _ in range(STEPS):
        start = time.perf_counter()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds = time.perf_counter() - start
    report = {
        **describe(DEVICE),
        "rank": arguments.rank,
        "tokens": arguments.tokens,
        "trained_parameters": sum(parameter.numel() for parameter in trained),
        "losses": losses,
        "last_step_seconds": seconds,
        "peak_allocated_gb": torch.cuda.max_memory_allocated() / 1e9,
        "peak_reserved_gb": torch.cuda.max_memory_reserved() / 1e9,
    }
    print(text := json.dumps(report, indent=1))
    if arguments.out:
        arguments.out.write_text(text + "\n")
    if losses[-1] >= losses[0]:
        raise SystemExit("the loss did not fall")


if __name__ == "__main__":
    main()
