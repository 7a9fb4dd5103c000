"""Time anymoe beside other libraries on one GPU, and save the figures for `chart.py`.

    python benchmarks/speed.py compile     # optional: fills the compilers' caches from parallel processes
    python benchmarks/speed.py run --out benchmarks/data/speed.json

docs/benchmarks.md names the peers' versions.
"""

import functools
import json
import multiprocessing
from pathlib import Path

import torch
import typer
from safetensors.torch import load_file

import anymoe
import peers
from anymoe.bench.measure import compare_decoding, compare_training, describe
from anymoe.ops.table import OPERATORS
from anymoe.shapes import PRESETS

TOKENS = {"qwen3-30b": 16_384, "deepseek-v3-ep8": 8192, "mixtral": 8192, "granite-1b": 65_536}
RECORDED = "granite-1b, recorded routing"
TRAINERS = ["anymoe FP8", "SonicMoE", "torch.compile", "Liger", "transformers grouped_mm"]
OTHERS = {**peers.PEERS, "anymoe FP8": functools.partial(anymoe.experts, precision="fp8_rowwise")}
DECODERS = ["transformers grouped_mm", "transformers batched_mm"]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
torch._inductor.config.autotune_local_cache = False  # `compile` shares the GPU, so its timings must not last
torch._dynamo.config.recompile_limit = 32


def build(problem, tokens=None, operator="experts"):
    torch.manual_seed(0)
    model = problem.split(",")[0]
    call = OPERATORS[operator].build(PRESETS[model], tokens or TOKENS[model], torch.bfloat16, "cuda")
    if problem == RECORDED:  # four copies of its 16,384 tokens, so that the host does not set the pace
        call.args[1].copy_(
            load_file(Path(__file__).parent / "data" / "granite_routing.safetensors")["ids"].repeat(4, 1)
        )
    return call


def warm(peer, problem, tokens, sonic_tile=None):
    if sonic_tile:
        peers.SONIC_TILES[:] = [sonic_tile, peers.SONIC_TILES[0]]
    call = build(problem, tokens)
    with torch.no_grad():
        OTHERS[peer](*call.args, **call.keywords)
    y = OTHERS[peer](*call.args, **call.keywords)
    y.backward(torch.randn_like(y))


@app.command("compile")
def compile_peers(peer: list[str] = TRAINERS):
    """Compile the peers' kernels. Nothing is timed, and no choice of tile is kept."""
    jobs = [("SonicMoE", "granite-1b", 2000, tile) for tile in peers.SONIC_TILES[1:]]
    jobs += [("torch.compile", model, None) for model in TOKENS]
    jobs += [("Liger", model, 2048) for model in TOKENS]
    spawn = multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=warm, args=job) for job in jobs if job[0] in peer]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


@app.command()
def run(out: Path = Path("speed.json"), peer: list[str] = TRAINERS, problem: list[str] = [*TOKENS, RECORDED]):  # noqa: B006
    """Time decoding, then each problem's training step. The file is saved after every one."""
    report = {**describe(torch.device("cuda")), "decoding": {}, "training": {}}

    def record(section, name, compare, names, make_call):
        results = compare({"anymoe": anymoe.experts} | {name: OTHERS[name] for name in names}, make_call())
        report[section][name] = {
            who: {"failure": result.failure} if result.failure else {k: round(v, 4) for k, v in result.figures.items()}
            for who, result in results.items()
        }
        print(section, name, *(f"\n  {who}: {figures}" for who, figures in report[section][name].items()), flush=True)
        out.write_text(json.dumps(report, indent=1) + "\n")
        torch.cuda.empty_cache()

    for tokens in (1, 16, 64):
        make_call = functools.partial(build, "qwen3-30b", tokens, "experts_prefill")
        record("decoding", str(tokens), compare_decoding, DECODERS, make_call)
    for name in problem:
        record("training", name, compare_training, peer, functools.partial(build, name))


if __name__ == "__main__":
    app()
