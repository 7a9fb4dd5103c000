"""How the time and memory of qwen3-30b's training step grow with the tokens.

python benchmarks/ops/scaling.py [--out FILE]
"""

import json
from pathlib import Path

import torch
import typer

import anymoe
from anymoe.bench.measure import compare_training, describe
from problems import build


def main(out: Path | None = None):
    rows = []
    for tokens in (16_384, 32_768, 65_536, 163_840):
        call = build("qwen3-30b", tokens)
        figures = compare_training({"anymoe": anymoe.experts}, call)["anymoe"].figures
        rows.append({"tokens": tokens, **{name: round(value, 2) for name, value in figures.items()}})
        print(rows[-1], flush=True)
    if out:
        gradients = sum(stack.nbytes for stack in call.args[3:]) / 2**20  # in every peak, whatever the tokens
        report = {**describe(torch.device("cuda")), "weight_gradients_mib": gradients, "rows": rows}
        out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
