"""How much of a link's time `overlap` hides, what it costs on a free link, and its peak memory: on one GPU.

    python benchmarks/parallel/overlap.py --out FILE

The one rank sends its tokens to itself. A stand-in for the link then holds 16 processors, on the transfer's stream and
for a time in proportion to the bytes: in all, 30% of the step with `overlap=1` and a free link.
"""

import json
import time
from pathlib import Path

import torch
import torch.distributed as dist
import triton
import triton.language as tl
import typer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import anymoe
from anymoe.bench.measure import describe, in_turns, worst_row
from anymoe.catalog.operators import OPERATORS
from anymoe.kernels.exchange.signals import nanoseconds
from anymoe.nn.beside import routed_plus_shared
from anymoe.nn.experts import SharedExpert
from anymoe.nn.stacks import SHARDING
from anymoe.parallel import shard_experts
from anymoe.shapes import PRESETS

PROCESSORS, SHARE = 16, 0.3
MODELS = {"deepseek-v3-ep8": (8192, True), "qwen3-30b": (16_384, False)}  # tokens; whether it has a shared expert
# By name: the processors that the products leave free, and whether all of them do, as between machines.
LINKS = {"link": (PROCESSORS, False), "link, as between machines": (PROCESSORS, True), "link, none free": (0, False)}


@triton.jit(do_not_specialize=["duration"])
def hold_kernel(duration: tl.int64):
    start = nanoseconds()
    while nanoseconds() - start < duration:
        pass


def with_stand_in(link):
    """Returns a list of one number: the nanoseconds that a byte of the link's rows takes."""
    pace, carry = [0.0], link.carry

    def slowly(tensors, sent, *args, **kwargs):
        duration = int(pace[0] * sum(sent) * tensors[0][:1].nbytes)
        if duration and link.device.type == "cuda":
            hold_kernel[(PROCESSORS,)](duration, num_warps=32)
        elif duration:
            time.sleep(duration / 1e9)
        return carry(tensors, sent, *args, **kwargs)

    link.carry = slowly
    return pace


def make_steps(model, tokens, overlaps, device):
    """By `overlap`, a function of the link that runs forward and backward. All share their weights."""
    shape, mesh = PRESETS[model], init_device_mesh(device.type, (1,))
    torch.manual_seed(0)
    x, ids, weights, gate_up, down = OPERATORS["experts"].build(shape, tokens, torch.bfloat16, device).args
    kind = {"activation": "swiglu", "gated": None, "bias": False, "device": device, "dtype": x.dtype}
    shared = SharedExpert(shape.hidden, shape.intermediate, **kind) if MODELS.get(model, (0, False))[1] else None
    upstream = torch.randn_like(x)

    def make_step(overlap):
        layer = anymoe.nn.Experts(shape.hidden, shape.intermediate, shape.experts, device="meta")
        layer.load_state_dict({"gate_up_proj": gate_up, "down_proj": down}, assign=True)
        link = getattr(shard_experts(layer, mesh, transport="collective", overlap=overlap), SHARDING).link
        leaves, pace = [x, weights, *layer.parameters(), *(shared.parameters() if shared else ())], with_stand_in(link)

        def step(link_ms=0.0, spare=0, slow=False):
            pace[0], link.lane.spare, link.lane.slow = link_ms * 1e6 / (4 * x.nbytes), spare, slow
            y = routed_plus_shared(layer, shared, x, ids, weights) if shared else layer(x, ids, weights)
            found = [y.detach(), *torch.autograd.grad(y, leaves, upstream)]
            return [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in found]

        return step

    return {overlap: make_step(overlap) for overlap in overlaps}


def peak_mib(step):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return round((torch.cuda.max_memory_allocated() - before) / 2**20)


def measure(model, tokens, overlaps, device, rounds):
    steps, spare = make_steps(model, tokens, overlaps, device), PROCESSORS * (device.type == "cuda")
    expected = steps[1]()
    for overlap, step in steps.items():
        got = step(0.1, spare, True)
        if max(map(worst_row, got, expected)) > 0.01 or not all(map(torch.equal, got, step())):
            raise SystemExit(f"overlap={overlap} gives other results")
    del expected, got
    if not rounds:
        return {}
    link_ms = SHARE * in_turns({1: steps[1]}, device, 200, 1)[1]
    work = {(overlap, "free"): step for overlap, step in steps.items()}
    for name, (free, slow) in LINKS.items():
        arguments = link_ms, min(free, spare), slow
        work |= {(overlap, name): lambda step=step, a=arguments: step(*a) for overlap, step in steps.items()}
    times, rows = in_turns(work, device, 100, rounds), {}
    print(f"{model}, {tokens} tokens; the stand-in takes {link_ms:.2f} ms")
    for overlap, step in steps.items():
        row = rows[f"overlap={overlap}"] = {f"{name}, ms": round(times[overlap, name], 3) for name in ("free", *LINKS)}
        row["peak_mib"] = peak_mib(step) if device.type == "cuda" else None
        hidden = (f"{name}: {1 - (times[overlap, name] - times[1, 'free']) / link_ms:.0%}" for name in LINKS)
        cost = f"{times[overlap, 'free']:.2f} ms ({times[overlap, 'free'] / times[1, 'free'] - 1:+.1%})"
        print(f"  overlap={overlap}: free {cost}, peak {row['peak_mib']} MiB. Hidden of {'; '.join(hidden)}")
    return {"tokens": tokens, "link_ms": round(link_ms, 3), **rows}


def main(out: Path = Path("overlap.json"), model: str = "", tokens: int = 0, rounds: int = 3):
    """With `--rounds 0` it only compares the results."""
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    names = [model] if model else MODELS
    figures = {name: measure(name, tokens or MODELS[name][0], (1, 2, 4), device, rounds) for name in names}
    out.write_text(json.dumps({**describe(device), **figures}, indent=1) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
