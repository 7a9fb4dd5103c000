"""Packed experts against anymoe's own bf16, side by side: decoding in a CUDA graph, and prefill.

    python benchmarks/ops/packed.py [--model qwen3-30b] [--out benchmarks/data/packed.json]

Each format is first compared with bf16 experts that hold its decoded weights.
"""

import argparse
import json
from pathlib import Path

import torch

import anymoe
from anymoe.bench.measure import compare_decoding, compare_training, describe
from anymoe.catalog.operators import OPERATORS
from anymoe.formats import pack
from anymoe.shapes import PRESETS

FORMATS = ("nvfp4", "mxfp4", "fp8_block")
DECODE, PREFILL = (1, 16, 64, 256, 2048), 16_384


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="qwen3-30b", choices=PRESETS)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    call = OPERATORS["experts_prefill"].build(PRESETS[arguments.model], PREFILL, torch.bfloat16, "cuda")
    rows = []
    for format in FORMATS:
        packed = [pack(stack, format) for stack in call.args[3:]]
        decoded = [stack.unpack() for stack in packed]
        both = {
            name: lambda *routed, stacks=stacks, **options: anymoe.experts(*routed, *stacks, **options)
            for name, stacks in (("bf16", decoded), (format, packed))
        }
        for tokens in (*DECODE, PREFILL):
            x, ids, weights = (tensor[:tokens] for tensor in call.args[:3])
            x = x.detach().requires_grad_(tokens == PREFILL)
            compare = compare_training if tokens == PREFILL else compare_decoding
            results = compare(both, type(call)(anymoe.experts, x, ids, weights, **call.keywords))
            if results[format].failure:
                raise SystemExit(f"{format} at {tokens} tokens: {results[format].failure}")
            for figure in ("forward_ms", "step_ms") if tokens == PREFILL else ("decode_ms",):
                bf16, ours = (results[name].figures[figure] for name in both)
                rows.append({"format": format, "tokens": tokens, "figure": figure, "bf16": bf16, "packed": ours})
                print(f"{format:10}{tokens:6} tokens  {figure:11}{ours:7.3f} against {bf16:6.3f}  {bf16 / ours:5.2f}x")
    if arguments.out:
        report = {**describe(torch.device("cuda")), "model": arguments.model, "rows": rows}
        arguments.out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
