"""Time the residual add and RMSNorm, forward and backward, beside other libraries on one GPU.

    python benchmarks/ops/norm.py --out FILE

The peers are Liger 0.8.7 and quack 0.3.11. One that is missing or fails is reported, and the rest go on.
"""

import functools
import json
from pathlib import Path

import torch
import torch.nn.functional as F
import typer

import anymoe
from anymoe.bench.measure import describe, in_turns

EPS = 1e-6
PASSES = {"forward": 4, "step": 8}  # tensors of [rows, width] that must be read or written


def eager(x, residual, weight):
    total = x + residual
    return F.rms_norm(total, weight.shape, weight, EPS), total


def liger(x, residual, weight):
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction

    return LigerFusedAddRMSNormFunction.apply(x, residual, weight, EPS)


def quack(x, residual, weight):
    from quack.rmsnorm import rmsnorm

    return rmsnorm(x, weight, residual=residual, eps=EPS, prenorm=True)


IMPLEMENTATIONS = {
    "anymoe": functools.partial(anymoe.add_rms_norm, eps=EPS),
    "eager": eager,
    "torch.compile": torch.compile(eager, dynamic=False, fullgraph=True),
    "Liger": liger,
    "quack": quack,
}


def step(function, inputs, upstream):
    outputs = function(*inputs)
    return [*outputs, *torch.autograd.grad(outputs, inputs, upstream)]


@torch.no_grad()
def worst_row(got, expected):
    """The largest relative error of a row, over all results. NaN if any holds one."""
    length = functools.partial(torch.linalg.vector_norm, dim=-1, dtype=torch.float32)
    return torch.stack([(length(a - b) / length(b)).max() for a, b in zip(got, expected, strict=True)]).max().item()


def main(out: Path = Path("norm.json"), rows: int = 131_072, width: int = 7168, device: str = "cuda"):
    """Check each implementation against PyTorch's, then time them in turns, so that all meet the same clocks."""
    torch.manual_seed(0)
    where = torch.device(device)
    x, residual, *upstream = (torch.randn(rows, width, dtype=torch.bfloat16, device=where) for _ in range(4))
    inputs = [tensor.requires_grad_() for tensor in (x, residual, torch.randn_like(x[0]))]
    expected = step(eager, inputs, upstream)

    results = {name: {} for name in [*IMPLEMENTATIONS, "copy"]}
    work = {("copy", "step"): functools.partial(torch.empty_like(x).copy_, x.detach())}
    for name, function in IMPLEMENTATIONS.items():
        try:
            error = worst_row(step(function, inputs, upstream), expected)
        except Exception as failure:  # peers raise their compilers' own types
            results[name]["failure"] = f"{type(failure).__name__}: {failure}".splitlines()[0]
            continue
        if not error < 0.02:
            results[name]["failure"] = f"a row differs by {error:.1%} from PyTorch's"
            continue
        work[name, "forward"] = functools.partial(function, *inputs)
        work[name, "step"] = functools.partial(step, function, inputs, upstream)
    del expected

    for (name, part), ms in in_turns(work, where, 150).items():
        passes = 2 if name == "copy" else PASSES[part]
        results[name] |= {f"{part}_ms": round(ms, 4), f"{part}_tb_s": round(passes * x.nbytes / ms / 1e9, 3)}

    columns = ["forward_ms", "forward_tb_s", "step_ms", "step_tb_s"]
    print(f"{f'{rows} x {width}':16}", *(f"{column:>13}" for column in columns))
    for name, figures in results.items():
        print(f"{name:16}", figures.get("failure") or " ".join(f"{figures.get(column, ''):>13}" for column in columns))
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps({**describe(where), "rows": rows, "width": width, "results": results}, indent=1) + "\n")
    raise typer.Exit(int("failure" in results["anymoe"]))


if __name__ == "__main__":
    typer.run(main)
