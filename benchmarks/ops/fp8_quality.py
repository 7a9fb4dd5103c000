"""Train one small MoE language model in bf16, FP8 and MXFP8, from the same weights on the same batches.

    python benchmarks/ops/fp8_quality.py --out FILE

The model predicts the bytes of Python's documentation as it ships for `help()` (copyright Python Software Foundation,
PSF License). Every tenth paragraph is held out. All of its feed-forward work is in the routed experts.
"""

import json
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import typer
from torch import nn

import anymoe
from anymoe.bench.measure import describe

WIDTH, HEADS, LAYERS, CONTEXT = 256, 4, 2, 128


class Block(nn.Module):
    def __init__(self, precision):
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.moe = anymoe.nn.MoE(WIDTH, 256, 8, 2, renormalize=True, precision=precision)

    def forward(self, x):
        q, k, v = self.qkv(self.first_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        y, routing = self.moe(self.second_norm(x), return_routing=True)
        return x + y, routing.balance_loss


class Model(nn.Module):
    def __init__(self, precision):
        super().__init__()
        self.bytes, self.places = (nn.Parameter(0.05 * torch.randn(count, WIDTH)) for count in (256, CONTEXT))
        self.blocks = nn.ModuleList(Block(precision) for _ in range(LAYERS))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False))

    def forward(self, text):
        """The cross-entropy of each next byte, and the balance loss."""
        x, balance = F.embedding(text[:, :-1], self.bytes) + self.places, 0
        with torch.autocast(x.device.type, torch.bfloat16):
            for block in self.blocks:
                x, loss = block(x)
                balance = balance + loss
            return F.cross_entropy(self.head(x).float().flatten(0, 1), text[:, 1:].flatten()), balance


def read_text(device):
    """Every window of the training text, and the held-out text cut into windows."""
    parts = list(dict.fromkeys(" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")))
    split = [part for place, part in enumerate(parts) if place % 10], parts[::10]
    train, held_out = (torch.tensor(list("\n".join(chosen).encode()), device=device) for chosen in split)
    return train.unfold(0, CONTEXT + 1, 1), held_out.unfold(0, CONTEXT + 1, CONTEXT)


def train(precision, steps, batch, seed, device):
    torch.manual_seed(seed)
    model, (windows, held_out) = Model(precision).to(device), read_text(device)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps, pct_start=0.1)
    losses = []
    for chosen in torch.randint(len(windows), (steps, batch)).to(device):
        loss, balance = model(windows[chosen])
        (loss + 0.01 * balance).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    with torch.no_grad():
        final = model.eval()(held_out)[0].item()
    losses = torch.stack(losses)
    curve = [round(loss, 4) for loss in losses.tolist()]
    return {"last_50_steps": round(losses[-50:].mean().item(), 4), "held_out": round(final, 4), "curve": curve}


def main(out: Path = Path("fp8_quality.json"), steps: int = 500, batch: int = 64, seed: int = 0):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    runs = {
        name: train(precision, steps, batch, seed, device)
        for name, precision in (("bf16", None), ("fp8", "fp8_rowwise"), ("mxfp8", "mxfp8"))
    }
    out.write_text(json.dumps({**describe(device), "seed": seed, **runs}) + "\n")
    for figure in ("last_50_steps", "held_out"):
        losses = {name: run[figure] for name, run in runs.items()}
        print(figure, *(f"{name} {loss} ({loss / losses['bf16'] - 1:+.2%})" for name, loss in losses.items()))


if __name__ == "__main__":
    typer.run(main)
