"""An eager step of PEFT's LoRA on the experts of Qwen3-30B-A3B cut to 12 layers: on transformers' code, and patched.

    python benchmarks/models/lora.py [--tokens 2048]... [--out benchmarks/data/lora.json]

A step is the loss, backward under gradient checkpointing and fused AdamW, for one sequence. The weights are random and
in bf16, the adapters have rank 16, and both versions share them all.
"""

import json
from functools import partial
from pathlib import Path

import peft
import torch
import typer

import anymoe
from anymoe.bench.measure import describe, in_turns
from generate import DEVICE, QWEN3_30B, random_model


def adapted(model):
    model.gradient_checkpointing_enable()
    config = peft.LoraConfig(r=16, target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
    return peft.get_peft_model(model, config).train()


def step(model, optimizer, ids):
    optimizer.zero_grad()
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    return loss.detach()


def main(tokens: list[int] = [2048, 8192], out: Path | None = None):  # noqa: B006
    torch.manual_seed(0)
    sizes = QWEN3_30B | {"num_hidden_layers": 12, "use_cache": False}
    stock, patched = adapted(random_model(sizes)), adapted(anymoe.patch(random_model(sizes)))
    patched.load_state_dict(stock.state_dict(keep_vars=True), assign=True)
    trained = [parameter for parameter in stock.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)  # so that the routing stays as it is

    report = {**describe(DEVICE), "peft": peft.__version__, "tokens": {}}
    for count in tokens:
        ids = torch.randint(sizes["vocab_size"], (1, count), device=DEVICE)
        work = {"PEFT": partial(step, stock, optimizer, ids), "anymoe": partial(step, patched, optimizer, ids)}
        rows = report["tokens"][count] = {}
        for name, run in work.items():
            loss, norm = run().item(), torch.nn.utils.get_total_norm([p.grad for p in trained]).item()
            rows[name] = {"loss": round(loss, 4), "gradient_norm": round(norm, 6)}
        torch.testing.assert_close(rows["anymoe"], rows["PEFT"], rtol=0.02, atol=0)
        for name, ms in in_turns(work, DEVICE, 1000).items():
            rows[name]["step_ms"] = round(ms, 1)
    print(text := json.dumps(report, indent=1))
    if out:
        out.write_text(text + "\n")


if __name__ == "__main__":
    typer.run(main)
