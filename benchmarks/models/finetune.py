"""Peak memory and speed of PEFT's LoRA on Qwen3-30B-A3B at full size, with random NVFP4 experts.

    python benchmarks/models/finetune.py [--rank 8] [--tokens 4096] [--out FILE]

Attention and experts are adapted, in PEFT's fp32. One sequence a step, with AdamW, gradient checkpointing and the loss
in chunks, as `SFTTrainer` has it. The same batch is repeated, so its loss must fall.
"""

import argparse
import json
import time
from pathlib import Path

import peft
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from anymoe.bench.measure import describe
from random_models import DEVICE, GPU, QWEN3_30B, TINY, packed_model

STEPS, CHUNK = 4, 256


def chunked_loss(model, ids):
    """Only one chunk's logits exist at a time."""

    def part(states, labels):
        return F.cross_entropy(model.lm_head(states).float(), labels, reduction="sum")

    states, labels = model.model(ids, use_cache=False).last_hidden_state[0, :-1], ids[0, 1:]
    chunks = zip(states.split(CHUNK), labels.split(CHUNK), strict=True)
    return sum(checkpoint(part, *chunk, use_reentrant=False) for chunk in chunks) / len(labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = packed_model(QWEN3_30B if GPU else TINY, "nvfp4").train()
    model.gradient_checkpointing_enable()
    targets = {
        "target_modules": [f"{name}_proj" for name in "qkvo"],
        "target_parameters": ["gate_up_proj", "down_proj"],
    }
    peft.get_peft_model(model, peft.LoraConfig(r=arguments.rank, **targets))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-4, fused=True)
    ids = torch.randint(model.config.vocab_size, (1, arguments.tokens), device=DEVICE)

    losses = []
    for _ in range(STEPS):
        start = time.perf_counter()
        loss = chunked_loss(model, ids)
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
