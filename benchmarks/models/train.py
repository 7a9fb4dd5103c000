"""A training step of Qwen3-30B-A3B cut to four layers, with random weights: as transformers runs it, and patched.

    python benchmarks/models/train.py [--batch 4] [--length 4096] [--out FILE]

A step is the loss, backward and fused AdamW, all in bf16. Both versions share one set of weights and optimizer states.
"""

import json
from pathlib import Path

import torch
import typer

import anymoe
from anymoe.bench.measure import describe, in_turns
from random_models import QWEN3_30B, random_model


def main(batch: int = 4, length: int = 4096, out: Path | None = None):
    torch.manual_seed(0)
    sizes = QWEN3_30B | {"num_hidden_layers": 4, "use_cache": False}
    stock, patched = random_model(sizes).train(), anymoe.patch(random_model(sizes).train())
    patched.load_state_dict(stock.state_dict(keep_vars=True), assign=True)
    optimizer = torch.optim.AdamW(stock.parameters(), lr=0.0, fused=True)  # so that the routing stays as it is
    tokens = torch.randint(sizes["vocab_size"], (batch, length), device="cuda")

    def step(model):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    work, rows = {"transformers": lambda: step(stock), "anymoe": lambda: step(patched)}, {}
    step(stock)  # makes the optimizer's states
    for name, run in work.items():
        optimizer.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        loss, peak = run().item(), torch.cuda.max_memory_allocated() / 2**30
        norm = torch.nn.utils.get_total_norm([p.grad.float().norm() for p in stock.parameters()]).item()
        rows[name] = {"loss": round(loss, 4), "gradient_norm": round(norm, 4), "peak_gib": round(peak, 2)}
    for figure in ("loss", "gradient_norm"):
        torch.testing.assert_close(rows["anymoe"][figure], rows["transformers"][figure], rtol=0.01, atol=0)
    for name, ms in in_turns(work, tokens.device, 1000).items():
        rows[name]["step_ms"] = round(ms, 1)

    settings = {"batch": batch, "length": length, "stock_experts": stock.config._experts_implementation}
    text = json.dumps({**describe(tokens.device), **settings, "rows": rows}, indent=1)
    print(text)
    if out:
        out.write_text(text + "\n")


if __name__ == "__main__":
    typer.run(main)
