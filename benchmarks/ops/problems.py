"""The problems that the benchmarks share, and variations of anymoe's training step on them."""

import dataclasses
from pathlib import Path

import torch
from safetensors.torch import load_file

import anymoe
from anymoe.bench.measure import graphed, training_step, worst_row
from anymoe.catalog.operators import OPERATORS
from anymoe.kernels.device import assume_target, current_target
from anymoe.shapes import PRESETS, Shape

SHAPES = {**PRESETS, "narrow": Shape(1536, 256, 128, 8)}
TOKENS = {"qwen3-30b": 16_384, "deepseek-v3-ep8": 8192, "mixtral": 8192, "narrow": 24_576, "granite-1b": 65_536}


def build(model, tokens=None, operator="experts"):
    """Routing is uniform, except for Granite: four copies of what the real model chose for 16,384 tokens."""
    torch.manual_seed(0)
    call = OPERATORS[operator].build(SHAPES[model], tokens or TOKENS[model], torch.bfloat16, "cuda")
    if model == "granite-1b" and tokens is None:
        recorded = load_file(Path(__file__).parents[1] / "data" / "granite_routing.safetensors")["ids"]
        call.args[1].copy_(recorded.repeat(4, 1))
    return call


def skewed(call):
    """The call with expert 0 among every token's choices."""
    x, ids, *rest = call.args
    first = ids[:, :1].where((ids == 0).any(1, keepdim=True), 0)
    return type(call)(call.func, x, torch.cat([first, ids[:, 1:]], 1), *rest, **call.keywords)


def checked_step(call, reference, **changes):
    """anymoe's step as on a GPU that differs from this one by `changes`, after a comparison with `reference`."""
    upstream, target = torch.randn_like(call.args[0]), dataclasses.replace(current_target(), **changes)
    step = assume_target(target)(training_step(anymoe.experts, call, upstream))
    expected = training_step(reference, call, upstream)()
    if not max(worst_row(*pair) for pair in zip(step(), expected, strict=True)) < 0.05:
        raise SystemExit(f"the results differ, with {changes}")
    return step


def checked_graph(function, call):
    """The replay of a step as a CUDA graph, after a comparison with the eager one."""
    step, captured = training_step(function, call, torch.randn_like(call.args[0])), []
    expected = step()
    replay = graphed(lambda: captured.append(step()))
    for tensor in captured[-1]:
        tensor.zero_()
    replay()
    if not max(worst_row(*pair) for pair in zip(captured[-1], expected, strict=True)) < 0.05:
        raise RuntimeError("its graph gives other results")
    return replay


def cublas_bound(call):
    """The step's six products alone, with the rows in place and shared out evenly."""
    x, ids, _, gate_up, down = (tensor.detach() for tensor in call.args)
    widths = (x.shape[1], gate_up.shape[1], down.shape[2])
    rows, pre, activated = (x.new_empty(len(down), ids.numel() // len(down), width).normal_() for width in widths)
    pairs = [
        (rows, gate_up.mT),
        (activated, down.mT),
        (rows, down),
        (rows.mT, activated),
        (pre, gate_up),
        (pre.mT, rows),
    ]
    return lambda: [torch.bmm(*pair) for pair in pairs]
