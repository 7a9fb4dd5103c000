"""`anymoe serve` through HTTP, beside vLLM's engine, on a model of full size with random weights.

    python benchmarks/models/serve.py anymoe vllm --out serve.json [--model gpt-oss-20b]

Both start side by side, each in a process of its own with a cache of the same size, and then take turns at each load
with the same prompts. Ours streams text to a client in a third process. vLLM's engine is stepped in its caller's
process, with no HTTP and no text. Rates count the new tokens over the whole time, prompts included.
"""

import argparse
import asyncio
import functools
import gc
import itertools
import json
import multiprocessing
import os
import random
import socket
import statistics
import string
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
CONTEXT = 40_960
STALL_MS = 500  # longer than any step, and shorter than a compile


class Request(NamedTuple):
    prompt: list[int]
    tokens: int
    at: float = 0  # seconds after the start
    sampled: bool = False


def draw(dice, vocabulary, scale, length):
    return dice.choices(range(vocabulary * 9 // 10), k=max(2, length // scale))


def arrivals(dice, vocabulary, scale):
    prompt = functools.partial(draw, dice, vocabulary, scale)
    times = itertools.accumulate(dice.expovariate(40) for _ in range(200 // scale))
    return [Request(prompt(dice.randint(100, 4000)), dice.randint(64, 256) // scale, at) for at in times]


def loads(dice, vocabulary, scale):
    """By name, the requests to run first, if any, and those to time."""
    prompt = functools.partial(draw, dice, vocabulary, scale)
    for count, sampled in itertools.product((1, 16, 64), (False, True)):
        requests = [Request(prompt(128), 256 // scale, 0, sampled) for _ in range(count)]
        yield f"{count} {'sampled' if sampled else 'greedy'}", [], requests
    yield "arrivals", [], arrivals(dice, vocabulary, scale)
    yield "32,768 tokens", [], [Request(prompt(32_768), 1)]
    yield "first turn", [], [Request(prompt(8000), 1)]
    yield "next turn", [Request(first := prompt(8000), 1)], [Request(first + prompt(100), 1)]


def sizes_of(args):
    from random_models import GPT_OSS_20B, QWEN3_30B, TINY

    return {"qwen3-30b": QWEN3_30B, "gpt-oss-20b": GPT_OSS_20B, "tiny": TINY}[args.model]


def letters_tokenizer(size):
    """A token for each of the first `size` strings of letters, so that decoding costs what it really does."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    words = itertools.chain.from_iterable(itertools.product(string.ascii_letters, repeat=n) for n in range(1, 5))
    tokens = Tokenizer(models.BPE(dict(zip(map("".join, words), range(size), strict=False)), []))
    tokens.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokens)


def serve_anymoe(args, pipe):
    from anymoe.models.generate.runner import open_runner
    from anymoe.models.server.app import run, serve
    from anymoe.models.server.engine import Engine
    from anymoe.models.server.prepare import Preparer
    from random_models import packed_model

    model = packed_model(sizes_of(args), "mxfp4" if args.model == "gpt-oss-20b" else "nvfp4")
    model.model.embed_tokens.weight.data *= 50  # tokens then stay distinct, and spread over the experts
    runner, size = open_runner(model, CONTEXT, serving=True, cache_tokens=args.cache), model.config.vocab_size
    server = serve(
        Engine(runner, frozenset()), Preparer("m", letters_tokenizer(size), CONTEXT, size, frozenset()), None
    )
    listener = socket.create_server(("127.0.0.1", 0))
    pipe.send(listener.getsockname()[1])
    run(server, listener)


async def ask(port, request, start):
    """When each piece of the answer came, and how many tokens it had."""
    body = {"prompt": request.prompt, "max_tokens": request.tokens, "stream": True, "ignore_eos": True, "seed": 0}
    body = json.dumps(body | (SAMPLED if request.sampled else {"temperature": 0})).encode()
    await asyncio.sleep(start + request.at - time.perf_counter())
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nConnection: close\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    events = [(time.perf_counter() - start, line) async for line in reader if line.startswith(b"data: {")]
    writer.close()
    return [at for at, _ in events], json.loads(events[-1][1][6:])["usage"]["completion_tokens"]


async def ask_all(port, requests):
    start = time.perf_counter()
    return await asyncio.gather(*(ask(port, request, start) for request in requests))


def spread_routing(model):
    """As in `serve_anymoe`. Among vLLM's dummy weights, gpt-oss's biases would send all tokens to the same experts."""
    for name, parameter in model.named_parameters():
        if name.endswith("router.bias"):
            parameter.data.zero_()
        elif name.endswith(("embedding.weight", "embed_tokens.weight")):
            parameter.data.normal_()


def serve_vllm(args, pipe):
    """With the batch sizes that its own server takes on an H100, and fewer sizes of graphs."""
    if args.vllm_path:
        ours = {*map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))}
        sys.path[:] = args.vllm_path + [folder for folder in sys.path if folder not in ours]
        os.environ["PYTHONPATH"] = os.pathsep.join(args.vllm_path)  # for the processes that it starts
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # its engine steps in this process
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # FlashInfer fetches or builds its kernels when it starts
    from transformers import GptOssConfig, Qwen3MoeConfig
    from vllm import LLM, SamplingParams

    sizes = pipe.recv()
    if args.model == "gpt-oss-20b":
        config = GptOssConfig(**sizes, architectures=["GptOssForCausalLM"], dtype="bfloat16", swiglu_limit=7.0)
        config.quantization_config = {"quant_method": "mxfp4"}
    else:
        config = Qwen3MoeConfig(**sizes, architectures=["Qwen3MoeForCausalLM"], dtype="bfloat16")
        names = [f"self_attn.{name}_proj" for name in "qkvo"] + ["mlp.gate"]
        plain = ["lm_head", *(f"model.layers.{i}.{name}" for i in range(config.num_hidden_layers) for name in names)]
        config.quantization_config = {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "group_size": 16,
            "ignore": plain,
        }
    token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2
    config.save_pretrained(folder := tempfile.mkdtemp())
    engine = LLM(
        folder, load_format="dummy", skip_tokenizer_init=True, max_model_len=CONTEXT, max_num_seqs=256,
        max_num_batched_tokens=8192, gpu_memory_utilization=0.05, kv_cache_memory_bytes=args.cache * token,
        compilation_config={"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 192, 256, 512]},
    ).llm_engine  # fmt: skip
    engine.apply_model(spread_routing)
    names = map(str, itertools.count())
    gc.freeze()
    pipe.send(None)
    while requests := pipe.recv():
        waiting, times, counts, start = requests[::-1], {}, {}, time.perf_counter()
        while waiting or engine.has_unfinished_requests():
            while waiting and waiting[-1].at <= time.perf_counter() - start:
                request, name = waiting.pop(), next(names)
                how = SAMPLED if request.sampled else {"temperature": 0}
                settings = SamplingParams(**how, max_tokens=request.tokens, ignore_eos=True, detokenize=False)
                engine.add_request(name, {"prompt_token_ids": request.prompt}, settings)
                times[name] = []
            for output in engine.step() if engine.has_unfinished_requests() else ():
                times[output.request_id].append(time.perf_counter() - start)
                counts[output.request_id] = len(output.outputs[0].token_ids)
        pipe.send([(times[name], counts[name]) for name in times])


def figures(requests, answers):
    assert [count for _, count in answers] == [request.tokens for request in requests]
    waits = sorted(b - a for times, _ in answers for a, b in itertools.pairwise(times))
    firsts = [times[0] - request.at for request, (times, _) in zip(requests, answers, strict=True)]
    return {
        "tokens_per_second": round(sum(count for _, count in answers) / max(times[-1] for times, _ in answers), 1),
        "first_token_ms": round(1e3 * statistics.median(firsts), 1),
        "wait_ms": round(1e3 * statistics.median(waits or [0]), 2),
        "wait_p99_ms": round(1e3 * waits[len(waits) * 99 // 100], 1) if waits else 0,
        "wait_max_ms": round(1e3 * max(waits, default=0), 1),
    }


def warm(name, run, vocabulary, scale):
    """vLLM compiles some kernels when it first meets a batch size, so the arrivals repeat until nothing stalls."""
    for load, _, requests in loads(random.Random(0), vocabulary, scale):
        if load not in ("arrivals", "32,768 tokens"):
            run([request._replace(tokens=3) for request in requests])
    for turn in range(5):
        requests = arrivals(random.Random(f"warm-up {turn}"), vocabulary, scale)
        longest = figures(requests, run(requests))["wait_max_ms"]
        print(f"{name}'s longest wait in the warm-up is {longest:,.0f} ms", flush=True)
        if longest < STALL_MS:
            break


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="+", choices=["anymoe", "vllm"])
    parser.add_argument("--model", choices=["qwen3-30b", "gpt-oss-20b", "tiny"], default="qwen3-30b")
    parser.add_argument("--cache", type=int, default=180_000, help="tokens")
    parser.add_argument("--rounds", type=int, default=2, help="of all but the arrivals")
    parser.add_argument("--vllm-path", nargs="*", default=[], help="vLLM's PYTHONPATH, in place of this one's")
    parser.add_argument("--wait-for", type=Path, help="after starting, time only once this file exists")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()

    spawn, pipes, runs, started = multiprocessing.get_context("spawn"), {}, {}, time.perf_counter()
    for name in args.contenders:
        pipes[name], theirs = spawn.Pipe()
        spawn.Process(target=globals()[f"serve_{name}"], args=(args, theirs), daemon=True).start()
        theirs.close()
    import torch

    from anymoe.bench.measure import describe
    from random_models import DEVICE, GPU, config_of

    if "vllm" in pipes:
        pipes["vllm"].send(sizes_of(args))
    for name, pipe in pipes.items():
        try:
            port = pipe.recv()
        except EOFError:
            print(f"{name} did not start", flush=True)
            continue
        print(f"{name} is ready after {time.perf_counter() - started:.0f} s", flush=True)
        runs[name] = lambda requests, pipe=pipe: pipe.send(requests) or pipe.recv()
        if port:
            runs[name] = lambda requests, port=port: asyncio.run(ask_all(port, requests))
    vocabulary, scale = config_of(sizes_of(args)).vocab_size, 32 if args.model == "tiny" else 1
    for name, run in runs.items():
        warm(name, run, vocabulary, scale)
    print(f"Warm after {time.perf_counter() - started:.0f} s", flush=True)
    while args.wait_for and not args.wait_for.exists():
        time.sleep(0.1)

    results = {}
    for turn in range(args.rounds):
        for (load, before, requests), (name, run) in itertools.product(
            loads(random.Random(turn + 2), vocabulary, scale), runs.items()
        ):
            if turn and load == "arrivals":
                continue
            before and run(before)
            free = torch.cuda.mem_get_info()[0] if GPU else 0
            row = figures(requests, run(requests))
            row["more_memory_mb"] = (free - torch.cuda.mem_get_info()[0]) // 10**6 if GPU else 0
            print(f"{load:14} {name:7}", json.dumps(row), flush=True)
            results.setdefault(load, {}).setdefault(name, []).append(row)
            if args.out:
                args.out.write_text(json.dumps(describe(DEVICE) | {"model": args.model, "results": results}) + "\n")
    for child in multiprocessing.active_children():
        child.kill()


if __name__ == "__main__":
    main()
