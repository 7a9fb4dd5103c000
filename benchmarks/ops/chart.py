"""Draw the README's chart and the FP8 loss curves from the saved figures. Needs matplotlib.

python benchmarks/ops/chart.py
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import torch

DATA, DOCS = Path(__file__).parents[1] / "data", Path(__file__).parents[2] / "docs"
COLOURS = {
    "anymoe FP8": "#7fb2e5",
    "anymoe": "#1160b0",
    "SonicMoE": "#e08a1e",
    "torch.compile": "#5f6b76",
    "Liger": "#98a2ab",
    "transformers grouped_mm": "#c3c9cf",
    "transformers batched_mm": "#c3c9cf",
}


def bars(axes, title, times, digits):
    names = sorted(times, key=times.get, reverse=True)
    labels = ["transformers" if name.startswith("transformers") else name for name in names]
    drawn = axes.barh(labels, [times[name] for name in names], color=[COLOURS[name] for name in names])
    axes.bar_label(drawn, fmt=f"%.{digits}f", padding=3)
    axes.set_title(title, loc="left", fontsize=10)
    axes.margins(x=0.16)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)


def speed():
    report = json.loads((DATA / "speed.json").read_text())
    figure, (top, bottom) = plt.subplots(2, 3, figsize=(11, 3.7), height_ratios=(3, 1), layout="constrained")
    for axes, model in zip(top, ("qwen3-30b", "deepseek-v3-ep8", "mixtral"), strict=True):
        times = {name: row["step_ms"] for name, row in report["training"][model].items() if name in COLOURS}
        bars(axes, f"Training step, {model}, ms", times, 1)
    for axes, (tokens, rows) in zip(bottom, report["decoding"].items(), strict=True):
        times = {name: 1e3 * row["decode_ms"] for name, row in rows.items()}
        better = min(times.keys() - {"anymoe"}, key=times.get)
        bars(axes, f"Decoding qwen3-30b, batch {tokens}, µs", {name: times[name] for name in ("anymoe", better)}, 0)
    figure.suptitle(f"Routed experts on one {report['device']}, bf16 unless marked. Shorter is faster.", fontsize=11)
    figure.savefig(DOCS / "speed.png", dpi=110)


def quality():
    report = json.loads((DATA / "fp8_quality.json").read_text())
    figure, (whole, late) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    for name, colour, style in (("bf16", COLOURS["anymoe"], "-"), ("fp8", COLOURS["SonicMoE"], "--")):
        curve = torch.tensor(report[name]["curve"])
        whole.plot(curve, style, color=colour, linewidth=1, label=name.replace("fp8", "FP8"))
        smooth = curve.unfold(0, 20, 1).mean(1)[-200:]
        late.plot(range(len(curve) - len(smooth), len(curve)), smooth, style, color=colour)
    whole.set(xlabel="step", ylabel="training loss, nats a byte")
    whole.legend(frameon=False)
    late.set(xlabel="step", ylabel="mean of 20 steps")
    figure.savefig(DOCS / "fp8_quality.png", dpi=100)


if __name__ == "__main__":
    speed()
    quality()
