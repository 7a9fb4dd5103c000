"""One layer of packed experts beside anymoe's own bf16, and beside Humming or Marlin, in turns.

    python benchmarks/ops/packed.py [MODEL:FORMAT]... [--peers] [--out FILE]

Every result is first compared with that of bf16 experts that hold the decoded weights. Inference is timed in a CUDA
graph, and the step with the input's gradient eagerly. The cases compile side by side, and are timed one at a time.
`--peers` needs vLLM 0.26 and humming-kernels 0.1.20. INT4 has groups of 128, as most checkpoints do.
"""

import json
import multiprocessing
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from packed_peers import PEERS

import anymoe
from anymoe.bench.measure import compare_decoding, compare_training, describe, training_step
from anymoe.catalog.operators import OPERATORS
from anymoe.formats import Packed, pack
from anymoe.formats.codes import FORMATS
from anymoe.shapes import PRESETS

CASES = [*(f"qwen3-30b:{format}" for format in FORMATS), "gpt-oss-20b:mxfp4"]
CASES += [f"deepseek-v3-ep8:{format}" for format in ("nvfp4", "fp8_block")]
TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 16_384)


def packed_like(stack, format):
    """With only such scales as the peers take, too."""
    packed = pack(stack, format)
    if format == "nvfp4":
        packed.global_scales.copy_(packed.global_scales.mean(1, keepdim=True))
    return Packed(format, packed.codes, packed.scales[..., ::4]) if format == "int4" else packed


def prepared(case, peers):
    """The contenders, and their calls by token count, each made once. The last call trains."""
    model, format = case.split(":")
    torch.manual_seed(0)
    call = OPERATORS["experts_prefill"].build(PRESETS[model], TOKENS[-1], torch.bfloat16, "cuda")
    packed = [packed_like(stack, format) for stack in call.args[3:]]
    stacks = {"bf16": [stack.unpack() for stack in packed], "packed": packed}
    ours = {
        name: lambda *routed, pair=pair: anymoe.experts(*routed, *pair, **call.keywords)
        for name, pair in stacks.items()
    }
    everyone = dict(ours)
    if peers and format in PEERS and not PRESETS[model].biased:
        everyone[PEERS[format].__name__] = PEERS[format](*packed)
    x, ids, weights = call.args[0], call.args[1].int(), call.args[2]
    call = partial(call.func, **call.keywords)  # which frees the weights that were packed
    calls = {tokens: partial(call.func, x[:tokens], ids[:tokens], weights[:tokens]) for tokens in TOKENS}
    step = partial(call.func, x.detach().requires_grad_(), ids, weights)
    for function in everyone.values():
        for each in calls.values():
            function(*each.args)
    for function in ours.values():
        training_step(function, step, x)()
    torch.cuda.empty_cache()
    return everyone, calls, ours, step


def measure(case, peers, ready, alone):
    try:
        everyone, calls, ours, step = prepared(case, peers)
    finally:
        ready.wait()
    with alone:
        found = {(tokens, "decode_ms"): compare_decoding(everyone, call) for tokens, call in calls.items()}
        found[TOKENS[-1], "step_ms"] = compare_training(ours, step)
        torch.cuda.empty_cache()
    rows = []
    for (tokens, figure), results in found.items():
        if failures := {name: result.failure for name, result in results.items() if result.failure}:
            raise RuntimeError(f"{case} at {tokens} tokens: {failures}")
        times = {name: round(1e3 * result.figures[figure], 1) for name, result in results.items()}
        rows.append({"case": case, "tokens": tokens, "with_gradient": figure == "step_ms", "microseconds": times})
        print(case, tokens, figure.removesuffix("_ms"), times, flush=True)
    return rows


def main(cases: Annotated[list[str] | None, typer.Argument()] = None, peers: bool = False, out: Path | None = None):
    cases, context = cases or CASES, multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(len(cases)) as pool:
        work = partial(measure, peers=peers, ready=manager.Barrier(len(cases)), alone=manager.Lock())
        rows = [row for some in pool.map(work, cases, 1) for row in some]
    if out:
        out.write_text(json.dumps({**describe(torch.device("cuda")), "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
