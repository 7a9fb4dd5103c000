"""Time anymoe beside other libraries on one GPU, and save the figures for `chart.py`.

    python benchmarks/ops/speed.py compile     # optional: fills the compilers' caches from parallel processes
    python benchmarks/ops/speed.py run --out FILE

docs/benchmarks.md names the peers' versions.
"""

import functools
import json
import multiprocessing
import statistics
import timeit
from pathlib import Path

import torch
import typer

import anymoe
import peers
from anymoe.bench.baseline import pytorch_experts
from anymoe.bench.measure import compare_decoding, compare_training, describe, training_step
from problems import TOKENS, build, checked_graph, checked_step, cublas_bound, skewed

TRAINERS = ["SonicMoE", "torch.compile", "Liger", "transformers grouped_mm"]
DECODERS = ["anymoe", "transformers grouped_mm", "transformers batched_mm"]
ALL = {"anymoe": anymoe.experts, **peers.PEERS}
PATHS = {"anymoe, portable kernels": {"name": "sm_100"}, "anymoe, pointers": {"descriptors": False}}  # sm_90's tiles

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
torch._inductor.config.autotune_local_cache = False  # `compile` shares the GPU, so its timings must not last
torch._dynamo.config.recompile_limit = 32


def warm(peer, model, tokens, sonic_tile=None):
    if sonic_tile:
        peers.SONIC_TILES[:] = [sonic_tile, peers.SONIC_TILES[0]]
    call = build(model, tokens)
    if peer in PATHS:
        checked_step(call, anymoe.experts, **PATHS[peer])
        return
    with torch.no_grad():
        ALL[peer](*call.args, **call.keywords)
    training_step(ALL[peer], call, torch.randn_like(call.args[0]))()


@app.command("compile")
def compile_peers(peer: list[str] = TRAINERS):
    """Compile the kernels. Nothing is timed, and no choice of tile is kept."""
    jobs = [("SonicMoE", "granite-1b", 2000, tile) for tile in peers.SONIC_TILES[1:]]
    jobs += [("torch.compile", model, None) for model in TOKENS]
    jobs += [("Liger", model, 2048) for model in TOKENS]
    jobs += zip(["anymoe", *PATHS], ["mixtral", "narrow", "qwen3-30b"], [4096] * 3, strict=True)
    spawn = multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=warm, args=job) for job in jobs if job[0] in [*peer, "anymoe", *PATHS]]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def beside(model, call, names):
    """What else is timed with a model's step."""
    work = {"cuBLAS bound": cublas_bound(call)}
    work |= {name: checked_step(call, anymoe.experts, **changes) for name, changes in PATHS.items()}
    if model == "qwen3-30b":
        work["anymoe, every token picks expert 0"] = checked_step(skewed(call), pytorch_experts)
    timed = [((name, "step_ms"), step) for name, step in work.items()]
    if model in ("qwen3-30b", "narrow"):  # steps so short that the host may set the pace
        for name in sorted(names & {"anymoe", "SonicMoE"}):
            try:
                timed.append(((name, "graph_ms"), checked_graph(ALL[name], call)))
            except RuntimeError as error:
                print(f"{name} is not timed in a graph: {error}")
    return timed


@torch.no_grad()
def eager_ms(call):
    """The wall time from a call to its finished result, with no graph."""
    times = {name: [] for name in DECODERS}
    for _ in range(10):
        for name in DECODERS:
            function = functools.partial(ALL[name], *call.args, **call.keywords)
            times[name] += timeit.repeat(lambda f=function: (f(), torch.cuda.synchronize()), number=1, repeat=100)
    return {name: {"eager_ms": round(1e3 * statistics.median(seconds), 4)} for name, seconds in times.items()}


@app.command()
def run(out: Path = Path("speed.json"), peer: list[str] = TRAINERS, problem: list[str] = [*TOKENS]):  # noqa: B006
    """Time decoding, then each problem's training step. The file is saved after every one."""
    report = {**describe(torch.device("cuda")), "decoding": {}, "eager": {}, "training": {}}

    def record(section, name, figures):
        report[section][name] = figures
        print(section, name, *(f"\n  {who}: {row}" for who, row in figures.items()), flush=True)
        out.write_text(json.dumps(report, indent=1) + "\n")
        torch.cuda.empty_cache()

    def rounded(results):
        return {
            who: {"failure": result.failure} if result.failure else {k: round(v, 4) for k, v in result.figures.items()}
            for who, result in results.items()
        }

    for tokens in (1, 16, 64):
        call = build("qwen3-30b", tokens, "experts_prefill")
        record("decoding", str(tokens), rounded(compare_decoding({name: ALL[name] for name in DECODERS}, call)))
        if tokens == 1:
            record("eager", "1", eager_ms(call))
    trainers = {name: ALL[name] for name in ["anymoe", *peer]}
    for model in problem:
        call = build(model)
        record("training", model, rounded(compare_training(trainers, call, beside(model, call, trainers.keys()))))


if __name__ == "__main__":
    app()
