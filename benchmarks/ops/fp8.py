"""Time the FP8 grouped GEMM and column-wise group quantizing beside PyTorch and torchao, on one GPU.

    python benchmarks/ops/fp8.py --out FILE

`step.py` times the experts' whole step in FP8.
"""

import functools
import json
from pathlib import Path

import torch
import typer

import anymoe
from anymoe.bench.measure import describe, graphed, in_turns
from anymoe.shapes import PRESETS

DEVICE = torch.device("cuda")
TOKENS = {"qwen3-30b": 16_384, "deepseek-v3-ep8": 8192, "mixtral": 8192}


def timed(works):
    return {name: round(ms, 4) for name, ms in in_turns(works, DEVICE, 200).items()}


def normal(*size):
    return torch.randn(size, dtype=torch.bfloat16, device=DEVICE)


def assert_near(got, expected, tolerance):
    error = ((got.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).max()
    assert error < tolerance, f"a row differs by {error:.3g}"


def routed_ends(model, multiple=1):
    """The groups of uniform routing, with their ends rounded down to a multiple."""
    shape = PRESETS[model]
    ids = normal(TOKENS[model], shape.experts).float().topk(shape.top_k).indices
    return (ids.flatten().bincount().cumsum(0) // multiple * multiple).int()


def gemm(model):
    """The gate/up product on quantized operands. PyTorch gets its fast accumulation, which is less exact than ours."""
    shape, ends = PRESETS[model], routed_ends(model)
    a, a_scales = anymoe.fp8.quantize_rows(normal(TOKENS[model] * shape.top_k, shape.hidden))
    b, b_scales = anymoe.fp8.quantize_rows(normal(shape.experts, 2 * shape.intermediate, shape.hidden))
    works = {
        "anymoe": lambda: anymoe.fp8.scaled_grouped_mm(a, b.mT, ends, a_scales, b_scales),
        "torch._scaled_grouped_mm": lambda: torch._scaled_grouped_mm(
            a, b.mT, a_scales, b_scales, offs=ends, out_dtype=torch.bfloat16, use_fast_accum=True
        ),
    }
    assert_near(*(work() for work in works.values()), 0.01)
    return timed(works)


def differentiable_gemm(model):
    """The gate/up product and both its gradients from bf16, quantizing included. torchao needs groups of 16n rows."""
    from torchao.prototype.moe_training import _to_fp8_rowwise_then_scaled_grouped_mm as torchao_mm

    shape, ends = PRESETS[model], routed_ends(model, 16)
    a = normal(TOKENS[model] * shape.top_k, shape.hidden).requires_grad_()
    b = normal(shape.experts, 2 * shape.intermediate, shape.hidden).requires_grad_()
    upstream = normal(len(a), b.shape[1])

    def step(product):
        c = product(a, b.mT, ends)
        return c, *torch.autograd.grad(c, (a, b), upstream)

    works = {
        "anymoe": functools.partial(step, functools.partial(anymoe.grouped_mm, precision="fp8_rowwise")),
        "torchao": functools.partial(step, functools.partial(torchao_mm, pad_token_groups_for_grouped_mm=False)),
    }
    unrounded = step(anymoe.grouped_mm)
    for work in works.values():
        for got, expected in zip(work(), unrounded, strict=True):
            assert_near(got, expected, 0.08)
    return timed(works)


def quantizing():
    """[65536, 7168] in 32 equal groups, the only sizes at which all of torchao's values are right.

    A call this short may wait for the host, so each is also timed in a CUDA graph.
    """
    from torchao.prototype.moe_training.kernels import triton_fp8_per_group_colwise_scales as torchao_quantize
    from torchao.prototype.moe_training.utils import torch_to_float8_per_group_colwise as torchao_reference

    x, ends = normal(65_536, 7168), torch.arange(1, 33, device=DEVICE, dtype=torch.int32) * 2048
    works = {"anymoe": lambda: anymoe.fp8.quantize_groups(x, ends, dim=0), "torchao": lambda: torchao_quantize(x, ends)}
    (q, scales), (expected, multipliers) = works["anymoe"](), torchao_reference(x, ends)
    assert torch.equal(q.view(torch.uint8), expected.view(torch.uint8))
    assert torch.equal(scales.flatten(), 1 / multipliers)
    assert_near(works["torchao"]()[0], q, 0.02)
    return timed(works | {f"{name}, graph": graphed(work) for name, work in works.items()})


def shorten_torchao():
    """Keep a few likely winners of the search over 36 tiles that its backward pass would start."""
    from torchao.prototype.moe_training.kernels import jagged_float8_scales

    jagged_float8_scales.kernel_configs_2D[:] = [
        config
        for config in jagged_float8_scales.kernel_configs_2D
        if config.kwargs["BLOCK_SIZE"] >= 64 and config.kwargs["BLOCK_SIZE_ITER"] <= 128 and config.num_stages == 2
    ]


def main(out: Path = Path("fp8.json")):
    torch.manual_seed(0)
    shorten_torchao()
    report = describe(DEVICE)
    jobs = {f"gemm_ms, {model}": functools.partial(gemm, model) for model in TOKENS}
    jobs["quantize_groups_ms"] = quantizing
    jobs |= {f"gemm_step_ms, {model}": functools.partial(differentiable_gemm, model) for model in TOKENS}
    for name, job in jobs.items():
        try:
            report[name] = job()
        except (RuntimeError, AssertionError) as error:
            report[name] = {"failure": str(error)[:200]}
        print(name, report[name], flush=True)
        out.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
