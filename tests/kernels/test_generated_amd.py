"""Faults of AMD's GPUs and compiler, which only the generated code can show."""

import re

import pytest
import torch

import anymoe
from anymoe.catalog.operators import OPERATORS
from anymoe.shapes import Shape
from anymoe.targets import release

pytest.importorskip("triton")

import triton
import triton.language as tl

import stand_in

pytestmark = pytest.mark.exhaustive
on_triton_3_8 = pytest.mark.skipif(release(triton.__version__) != (3, 8), reason="the fault is Triton 3.8's")

PIPELINED = {"ragged_rows", "ragged_reduction", "few_tokens"}
PRODUCTS = PIPELINED | {"packed_rows", "narrow_rows", "factor_gradient", "one_token_up", "one_token_down"}


def assembly(target, dtype, kernels):
    """Of the first form of each of these kernels, with the addressing that tensors of 2 GiB and more get."""
    real, triton.knobs.amd.use_buffer_ops = triton.compile, False
    stand_in.install(target)
    fake, sources = triton.compile, {}

    def compile(source, **options):
        sources.setdefault(source.fn.__name__.removesuffix("_kernel"), (source, options))
        return fake(source, **options)

    triton.compile = triton.compiler.compile = compile
    for name in ("experts", "experts_adapted", "experts_decode", "experts_one_token", "experts_nvfp4_decode"):
        y = OPERATORS[name].build(Shape(256, 128, 2, 2), 300, dtype, "cpu")()
        if y.requires_grad:
            y.backward(torch.empty_like(y))
    return {name: real(sources[name][0], **sources[name][1]).asm["amdgcn"] for name in kernels}


def test_fp16_keeps_off_the_instructions_that_flush_it_on_gfx90a():
    for name, code in stand_in.run(assembly, "gfx90a", torch.float16, PRODUCTS).items():
        assert not re.findall(r"v_(?:mfma|dot2)\w*f16", code), name
        assert ("v_mfma" in code) != name.startswith("one_token"), name


@on_triton_3_8
def test_masked_loads_go_through_registers_on_gfx950():
    for name, code in stand_in.run(assembly, "gfx950", torch.bfloat16, PIPELINED).items():
        assert "global_load_dwordx4" in code, name
        assert "global_load_lds" not in code, name


@triton.jit
def gram(a, c, steps, rows, MASKED: tl.constexpr):
    index, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        pointers = a + step.to(tl.int64) * 4096 + index[:, None] * 64 + index[None, :]
        block = tl.load(pointers, index[:, None] < rows, other=0.0) if MASKED else tl.load(pointers)
        total = tl.dot(block, tl.load(a + index[:, None] * 64 + index[None, :]), total)
    tl.store(c + index[:, None] * 64 + index[None, :], total)


def launch_gram(steps, masked, device):
    a = torch.empty(steps, 4096, dtype=torch.bfloat16, device=device)
    gram[(1,)](a, torch.empty(64, 64, device=device), steps, 48, masked)


def launch_large_and_masked(device):
    launch_gram(2**19, True, device)


def launch_small_or_unmasked(device):
    launch_gram(16, True, device)
    launch_gram(2**19, False, device)


@on_triton_3_8
def test_the_checker_finds_masked_direct_loads_in_anyones_kernel():
    [finding] = anymoe.check.run(f"{__file__}:launch_large_and_masked", "gfx950").findings
    assert finding.message.startswith("masked-direct-load")
    assert anymoe.check.run(f"{__file__}:launch_small_or_unmasked", "gfx950").findings == []
