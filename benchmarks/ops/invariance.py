"""What `anymoe.batch_invariant` costs a layer of Qwen3-30B's shape: a training step, and one token in a CUDA graph.

python benchmarks/ops/invariance.py [--out FILE]
"""

import json
from functools import partial
from pathlib import Path

import torch
import typer

import anymoe
from anymoe.bench.measure import describe, graphed, in_turns
from anymoe.formats import pack

DEVICE = torch.device("cuda")


def build(format, shared):
    layer = anymoe.nn.MoE(2048, 768, 128, 8, shared_intermediate=shared, device=DEVICE, dtype=torch.bfloat16)
    for name in ("gate_up_proj", "down_proj") if format != "bf16" else ():
        packed = pack(getattr(layer.experts, name).detach(), format)
        delattr(layer.experts, name)
        setattr(layer.experts, name, packed)
    return layer


def step(layer, x, enabled):
    with anymoe.batch_invariant(enabled):
        torch.autograd.grad(layer(x), [x, *layer.parameters()], x.detach())


@torch.no_grad()
def token(layer, x, enabled):
    with anymoe.batch_invariant(enabled):
        layer(x[:1])


def main(out: Path | None = None):
    x, rows = torch.randn(16_384, 2048, device=DEVICE, dtype=torch.bfloat16, requires_grad=True), {}
    for format, shared in (("bf16", 0), ("bf16", 768), ("nvfp4", 0)):
        layer, work = build(format, shared), {}
        for enabled in (False, True):
            work[f"step, {enabled}"], one = (partial(function, layer, x, enabled) for function in (step, token))
            work[f"step, {enabled}"](), one()
            work[f"token, {enabled}"] = graphed(one)
        rows[name := format + ", shared expert" * bool(shared)] = times = in_turns(work, DEVICE, 80)
        print(name, {key: round(1e3 * ms, 1) for key, ms in times.items()}, flush=True)
    if out:
        out.write_text(json.dumps({**describe(DEVICE), "milliseconds": rows}, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
