"""Tokens/s and peak memory of Qwen3-30B-A3B at full size, with random weights, answering one prompt greedily.

    python benchmarks/models/generate.py nvfp4 --out nvfp4.json
    python benchmarks/models/generate.py transformers transformers_compiled --out transformers.json

nvfp4, mxfp4, fp8_block and bf16 are anymoe's, through the loop of `anymoe generate`. The other two are transformers'
`generate` in bf16: as it comes, and with a static cache, which it compiles. All warm up before any is timed.
A rate is the new tokens over the time of the whole call, prompt included. Memory is the whole process's, so give a
contender a process of its own to learn its peak.
"""

import argparse
import json
import statistics
import sys
import time
from functools import cache, partial
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import anymoe
from anymoe.formats import pack
from anymoe.models.generate.loop import Decoder

QWEN3_30B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "tie_word_embeddings": False,
    "eos_token_id": None,
}
TINY = QWEN3_30B | {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2, "head_dim": 8}
TINY |= {"num_experts": 16, "moe_intermediate_size": 32}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
GPU = DEVICE.type == "cuda"


def random_model(sizes):
    with DEVICE:
        return AutoModelForCausalLM.from_config(Qwen3MoeConfig(**sizes), dtype=torch.bfloat16).eval()


def packed_model(sizes, format):
    """Built with slivers for experts, so that the bf16 ones never exist. Each is a copy of one random expert."""
    model = anymoe.patch(random_model(sizes | {"moe_intermediate_size": 1}))
    E, H, width = sizes["num_experts"], sizes["hidden_size"], sizes["moe_intermediate_size"]
    for layer in model.model.layers:
        for name, shape in (("gate_up_proj", (2 * width, H)), ("down_proj", (H, width))):
            one = pack(torch.randn(1, *shape, device=DEVICE) * model.config.initializer_range, format)
            delattr(layer.mlp.experts, name)
            setattr(layer.mlp.experts, name, one.select(experts=torch.zeros(E, dtype=torch.long, device=DEVICE)))
    return model


def timed(call):
    if GPU:
        torch.cuda.synchronize()
    start = time.perf_counter()
    call().cpu()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = ["nvfp4", "mxfp4", "fp8_block", "bf16", "transformers", "transformers_compiled"]
    parser.add_argument("contenders", nargs="+", choices=names)
    parser.add_argument("--prompt", type=int, nargs="+", default=[128], help="prompt lengths, in tokens")
    parser.add_argument("--tokens", type=int, default=256, help="new tokens")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="a toy model, to try the script")
    parser.add_argument("--wait-for", type=Path, help="after warming up, time only once this file exists")
    parser.add_argument("--profile", action="store_true", help="print the kernels of one more call")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()

    torch.manual_seed(0)
    sizes = TINY if args.tiny else QWEN3_30B
    stock = cache(lambda: random_model(sizes))
    runs = []
    for name in args.contenders:
        if name.startswith("transformers"):
            runner = stock()
            options = {"cache_implementation": "static"} if name == "transformers_compiled" else {}
        else:
            runner = Decoder(anymoe.patch(random_model(sizes)) if name == "bf16" else packed_model(sizes, name))
            options = {}
        for length in args.prompt:
            ids = torch.randint(sizes["vocab_size"], (1, length), generator=torch.Generator().manual_seed(0)).to(DEVICE)
            call = partial(runner.generate, ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
            count = min(8, args.tokens) if name == "transformers" else args.tokens  # the others size a cache by it
            warm_up = timed(partial(call, max_new_tokens=count))
            print(f"{name}, prompt of {length}: warm after {warm_up:.1f} s", file=sys.stderr, flush=True)
            runs.append((name, length, runner, call, warm_up))

    while args.wait_for and not args.wait_for.exists():
        time.sleep(0.1)

    results = []
    for name, length, runner, call, warm_up in runs:
        seconds = [timed(partial(call, max_new_tokens=args.tokens)) for _ in range(args.repeats)]
        first = timed(partial(call, max_new_tokens=1))
        compiled = name == "transformers_compiled" and hasattr(runner, "_compiled_call")
        results.append(
            {
                "contender": name,
                "prompt_tokens": length,
                "new_tokens": args.tokens,
                "tokens_per_second": round(args.tokens / statistics.median(seconds), 1),
                "seconds": [round(value, 3) for value in seconds],
                "first_token_seconds": round(first, 3),
                "warm_up_seconds": round(warm_up, 1),
                "graphs_or_compiled": runner.graphs if isinstance(runner, Decoder) else compiled,
                "peak_allocated_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2) if GPU else None,
                "peak_reserved_gb": round(torch.cuda.max_memory_reserved() / 1e9, 2) if GPU else None,
            }
        )
        print(json.dumps(results[-1]), flush=True)
        if args.out:
            versions = {"torch": torch.__version__, "transformers": transformers.__version__}
            device = torch.cuda.get_device_name() if GPU else "cpu"
            args.out.write_text(json.dumps({"device": device, **versions, "results": results}, indent=1) + "\n")

    for *_, call, _ in runs if args.profile else []:
        with torch.profiler.profile() as profile:
            call(max_new_tokens=16).cpu()
        print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=30, max_name_column_width=70))


if __name__ == "__main__":
    main()
