"""Count the bytes that cross between two machines, which four CPU ranks stand for, in one layer's training step.

    torchrun --nproc-per-node 4 benchmarks/parallel/machines.py --out FILE

Tokens have DeepSeek-V3's width and choose 8 of 256 experts within 4 of 8 groups: evenly, as the calculation has it, or
by its router. The experts are narrow, which changes no byte that travels. All that is handed to an all-to-all counts.
"""

import json
from pathlib import Path

import torch
import torch.distributed as dist
import typer
from calculation import EXPERTS, GROUPS, HIDDEN, TOP_GROUPS, TOP_K, VISIT, chance_of_a_visit
from torch.distributed.device_mesh import init_device_mesh

import anymoe
from anymoe.bench.measure import describe
from anymoe.parallel import shard_experts
from anymoe.parallel.transport.collective import Collective


def even_choices(tokens):
    kept = torch.rand(tokens, GROUPS).argsort(1) < TOP_GROUPS
    return (torch.rand(tokens, EXPERTS) + kept.repeat_interleave(EXPERTS // GROUPS, 1)).topk(TOP_K).indices


def far_visits(ids, places):
    """How many the tokens pay to the other machine, if its ranks are `places / 2` places."""
    visited = torch.zeros(len(ids), places).scatter_(1, ids // (EXPERTS // places), 1)
    return int(visited.chunk(2, 1)[dist.get_rank() < 2].sum())


def count_bytes():
    """From now on: a list of one number, the bytes that this rank sends to the other machine."""
    total, send, here = [0], Collective.all_to_all, dist.get_rank() // 2

    def counting(self, target, source, received, sent, *args, **kwargs):
        rows = sum(count for rank, count in enumerate(sent or [1] * 4) if rank // 2 != here)
        total[0] += rows * source.shape[1] * source.itemsize
        return send(self, target, source, received, sent, *args, **kwargs)

    Collective.all_to_all = counting
    return total


def main(out: Path = Path("machines.json"), tokens: int = 1024):
    mesh, report = init_device_mesh("cpu", (4,)), describe(torch.device("cpu")) | {"tokens": tokens}
    torch.manual_seed(0)
    kind = {"score": "sigmoid", "groups": GROUPS, "top_groups": TOP_GROUPS, "dtype": torch.bfloat16}
    router, total = anymoe.nn.Router(HIDDEN, EXPERTS, TOP_K, **kind), count_bytes()
    torch.manual_seed(1 + dist.get_rank())
    x = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16, requires_grad=True)
    choices = {"even choices": even_choices(tokens), "the router": router(x)[0]}
    ways = {"once a rank": (4, None), "once a machine": (2, None), "once a machine, FP8": (2, "fp8_rowwise")}
    for way, (places, precision) in ways.items():
        layer = anymoe.nn.Experts(HIDDEN, 1, EXPERTS, precision=precision, dtype=torch.bfloat16)
        shard_experts(layer, mesh, ranks_per_machine=4 if places == 4 else 2, overlap=2)
        size = VISIT - (HIDDEN - 4) * bool(precision)
        evenly = round(4 * tokens * size * places / 2 * chance_of_a_visit(EXPERTS // places))
        for name, ids in choices.items():
            total[0] = 0
            layer(x, ids, torch.rand(ids.shape)).sum().backward()
            dist.all_reduce(sums := torch.tensor([*total, size * far_visits(ids, places)]))
            measured, for_these = sums.tolist()
            report[f"{way}, {name}"] = {"bytes": measured, "calculated": for_these, "calculated_evenly": evenly}
            if dist.get_rank() == 0:
                errors = (
                    f"{measured / for_these - 1:+.2%} for these choices, {measured / evenly - 1:+.2%} for even ones"
                )
                print(f"{way}, {name}: {measured:,} B. Against the calculation, {errors}")
    if dist.get_rank() == 0:
        out.write_text(json.dumps(report, indent=1) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
