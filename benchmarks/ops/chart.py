"""Draw the README's chart and the FP8 loss curves from the saved figures. Needs matplotlib.

python benchmarks/ops/chart.py
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import torch

DATA, DOCS = Path(__file__).parents[1] / "data", Path(__file__).parents[2] / "docs"
OURS, PEER, OTHER = "#1160b0", "#e08a1e", "#98a2ab"


def figures(name):
    return json.loads((DATA / f"{name}.json").read_text())


def bars(axes, title, values, digits=0):
    """`values` has anymoe first, and then its best peer."""
    drawn = axes.barh(list(values), list(values.values()), color=[OURS, PEER, OTHER][: len(values)])
    axes.bar_label(drawn, fmt=f"{{:,.{digits}f}}", padding=3)
    axes.set_title(title, loc="left", fontsize=9.5)
    axes.invert_yaxis()
    axes.margins(x=0.28)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)


def speed():
    figure = plt.figure(figsize=(11, 3.3), layout="constrained")
    upper, lower = figure.subfigures(2)
    upper.suptitle("Training Qwen3-30B-A3B on an H100, ms a step. Shorter is faster.", x=0.01, ha="left", weight="bold")
    lower.suptitle("Serving with 4-bit experts, tokens/s. Longer is faster.", x=0.01, ha="left", weight="bold")
    (experts, model, lora), (one, many, gpt_oss, long) = upper.subplots(1, 3), lower.subplots(1, 4)

    rows = figures("training")["training"]["qwen3-30b"]
    steps = {name: rows[name]["step_ms"] for name in ("anymoe", "SonicMoE", "torch.compile")}
    bars(experts, "One layer's experts", steps, 1)
    rows = figures("model")["rows"]
    bars(model, "The model at 4 layers", {name: rows[name]["step_ms"] for name in ("anymoe", "transformers")})
    rows = figures("lora")["tokens"]["8192"]["step_ms"]
    bars(lora, "LoRA through PEFT at 12 layers", {"anymoe": rows["bf16"], "transformers": rows["PEFT"]})

    for axes, file, load, title in (
        (one, "serving", "1 greedy", "Qwen3-30B-A3B, one request"),
        (many, "serving", "64 greedy", "Qwen3-30B-A3B, 64 requests"),
        (gpt_oss, "serving_gpt_oss", "64 greedy", "gpt-oss-20b, 64 requests"),
    ):
        rows = figures(file)["results"][load]
        bars(axes, title, {name: rows[name.lower()][0]["tokens_per_second"] for name in ("anymoe", "vLLM")})
    rows = figures("serving_gpt_oss")["results"]["32,768 tokens"]
    rates = {name: 32_768e3 / rows[name.lower()][0]["first_token_ms"] for name in ("anymoe", "vLLM")}
    bars(long, "gpt-oss-20b, a long prompt", rates)
    figure.savefig(DOCS / "speed.png", dpi=100)


def quality():
    report = figures("fp8_quality")
    figure, (whole, late) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    for name, colour, style in (("bf16", OURS, "-"), ("fp8", PEER, "--"), ("mxfp8", OTHER, ":")):
        curve = torch.tensor(report[name]["curve"])
        whole.plot(curve, style, color=colour, linewidth=1, label=name if name == "bf16" else name.upper())
        smooth = curve.unfold(0, 20, 1).mean(1)[-200:]
        late.plot(range(len(curve) - len(smooth), len(curve)), smooth, style, color=colour)
    whole.set(xlabel="step", ylabel="training loss, nats a byte")
    whole.legend(frameon=False)
    late.set(xlabel="step", ylabel="mean of 20 steps")
    figure.savefig(DOCS / "fp8_quality.png", dpi=100)


if __name__ == "__main__":
    speed()
    quality()
