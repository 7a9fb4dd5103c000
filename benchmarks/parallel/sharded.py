"""Time a sharded layer on one rank beside the unsharded one: what sharding costs before any byte crosses a link.

    python benchmarks/parallel/sharded.py --out FILE

By default a rank that is alone exchanges nothing. With a transport named, it does all that it would do among others,
and sends every token to itself. An eager step may wait for the host, so those that a CUDA graph can hold are also
timed in one.
"""

import json
from pathlib import Path

import torch
import torch.distributed as dist
import typer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import anymoe
from anymoe.bench.measure import describe, graphed, in_turns
from anymoe.catalog.operators import OPERATORS
from anymoe.parallel import shard_experts
from anymoe.shapes import PRESETS


def make_steps(model, tokens, device):
    """By name, a function that runs the experts forward and backward. All share their weights."""
    shape, mesh = PRESETS[model], init_device_mesh(device.type, (1,))
    torch.manual_seed(0)
    x, ids, weights, gate_up, down = OPERATORS["experts"].build(shape, tokens, torch.bfloat16, device).args
    upstream = torch.randn_like(x)

    def make_step(options):
        layer = anymoe.nn.Experts(shape.hidden, shape.intermediate, shape.experts, device="meta")
        layer.load_state_dict({"gate_up_proj": gate_up, "down_proj": down}, assign=True)
        if options is not None:
            shard_experts(layer, mesh, **options)
        leaves = [x, weights, *layer.parameters()]

        def step():
            y = layer(x, ids, weights)
            return [y.detach(), *torch.autograd.grad(y, leaves, upstream)]

        return step

    ways = {"unsharded": None, "auto": {}, "collective": {"transport": "collective"}}
    if device.type == "cuda":
        ways["peer"] = {"transport": "peer", "capacity": tokens}
    return {name: make_step(options) for name, options in ways.items()}


def main(out: Path = Path("sharded.json"), model: str = "qwen3-30b", tokens: int = 16_384, rounds: int = 5):
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    steps = make_steps(model, tokens, device)
    expected = steps["unsharded"]()
    for name, step in steps.items():
        got = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in step())
        if not all(map(torch.equal, got, expected)):
            raise SystemExit(f"{name} differs from the unsharded layer")
    del expected
    if device.type == "cuda":
        steps |= {f"{name}, graph": graphed(steps[name]) for name in ("unsharded", "auto", "peer")}

    step_ms = {name: round(ms, 4) for name, ms in in_turns(steps, device, 400, rounds).items()}
    for name, ms in step_ms.items():
        base = step_ms["unsharded, graph" if name.endswith("graph") else "unsharded"]
        print(f"{name}: {ms:.2f} ms, {ms / base - 1:+.1%}")
    report = {**describe(device), "model": model, "tokens": tokens, "step_ms": step_ms}
    out.write_text(json.dumps(report, indent=1) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
