"""What is read from a kernel's generated code: its matrix instructions, emulated dots and known faults."""

import linecache

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import hip
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged
from triton.tools.tensor_descriptor import TensorDescriptor

from anymoe import check

pytestmark = pytest.mark.exhaustive
FP8 = torch.float8_e4m3fn


@triton.jit
def product(a, b, c, K, M: tl.constexpr, HOW: tl.constexpr):
    rows, cols, depth = tl.arange(0, M), tl.arange(0, 32), tl.arange(0, 32)
    total, second = tl.zeros((M, 32), tl.float32), tl.zeros((M, 32), tl.float32)
    for k in range(0, K, 32):
        lefts, rights = a + rows[:, None] * K + (k + depth)[None, :], b + cols[None, :] * K + (k + depth)[:, None]
        left, right = tl.load(lefts), tl.load(rights)
        if HOW == "computed":
            left = left * left
        if HOW == "scaled":
            total += tl.dot(left, right) * tl.load(c + k)
        else:
            total = tl.dot(left, right, total, "ieee")
        if HOW == "chained":
            total = tl.dot(tl.load(lefts + M * K), tl.load(rights + 32 * K), total)
        if HOW == "apart":
            second = tl.dot(tl.load(lefts + M * K), tl.load(rights + 32 * K), second)
    tl.store(c + rows[:, None] * 32 + cols[None, :], total + second)


@triton.jit
def block_scaled(a, scales, c, K, M: tl.constexpr):
    rows, lanes, blocks = tl.arange(0, M)[:, None], tl.arange(0, 128), tl.arange(0, 4)[None, :]
    total = tl.zeros((M, 128), tl.float32)
    for k in range(0, K, 128):
        left, right = tl.load(a + k + rows * K + lanes[None, :]), tl.load(a + k + lanes[:, None] + lanes[None, :] * K)
        own, theirs = tl.load(scales + k + rows * 4 + blocks), tl.load(scales + 4 * (K + k + lanes[:, None]) + blocks)
        total = tl.dot_scaled(left, own, "e4m3", right, theirs, "e4m3", total)
    tl.store(c + rows * 128 + lanes[None, :], total)


@triton.jit
def clock(c, WAITS: tl.constexpr):
    if WAITS:
        tl.store(c, tl.inline_asm_elementwise("s_memrealtime $0\ns_waitcnt lgkmcnt(0)", "=s", [], tl.int64, False, 1))
    else:
        tl.store(c, hip.memrealtime())


@triton.jit
def described(rows, c, RAGGED: tl.constexpr):
    block = load_ragged(rows, 0, 16, [0, 0]) if RAGGED else rows.load([0, 0])
    tl.store(c, tl.max(block))


def launch(device):
    def run(name, kernel, *args, **options):
        kernel = triton.jit(kernel.fn)
        kernel.__name__ = name
        kernel[(1,)](*args, **options)

    def multiply(name, dtype, rows, how="", **options):
        x = torch.empty(512, 4096, dtype=dtype, device=device)
        run(name, product, x, x, c, 4096, rows, how, **options)

    c, capability = torch.empty(2**16, device=device), torch.cuda.get_device_capability()
    if torch.version.hip:
        multiply("plain", torch.float16, 64)
        run("early", clock, c, False)
        run("waits", clock, c, True)
    elif capability == (8, 9):
        multiply("summed", FP8, 16)
        multiply("scaled", FP8, 16, "scaled")
        multiply("fp32", torch.float32, 16)
    elif capability == (9, 0):
        multiply("plain", torch.float16, 64)
        multiply("computed", torch.float16, 64, "computed")
        multiply("one_stage", torch.float16, 64, "computed", num_stages=1)
        multiply("fp8_tall", FP8, 64)
        multiply("fp8_short", FP8, 16)
    else:
        multiply("chained", torch.float16, 64, "chained")
        multiply("apart", torch.float16, 64, "apart")
        blocks, scales = (torch.empty(128, 256, dtype=x, device=device) for x in (FP8, torch.uint8))
        run("blocks_tall", block_scaled, blocks, scales, c, 256, 128)
        run("blocks_short", block_scaled, blocks, scales, c, 256, 16)
        small, large = torch.empty(511, 64, device=device), torch.empty(512, 64, device=device)
        run("ragged_small", described, create_ragged_descriptor(small, [16, 16]), c, True)
        run("ragged_large", described, create_ragged_descriptor(large, [16, 16]), c, True)
        run("dense_small", described, TensorDescriptor.from_tensor(small, [16, 16]), c, False)


@pytest.fixture(scope="module")
def report():
    return check.run(launch, ["sm_89", "sm_90", "sm_100", "gfx942"])


def test_known_faults_are_warnings_and_their_near_misses_are_not(report):
    expected = {
        ("sm_89", "summed", "short-fp8-sum"),
        ("sm_90", "computed", "pending-registers"),
        ("sm_100", "ragged_small", "small-descriptor"),
        ("gfx942", "early", "early-clock"),
    }
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9):
        expected.add(("sm_100", "chained", "chained-dots"))
    found = [x for x in report.findings if x.kind == "known-fault"]
    assert {(x.target, x.kernel, x.message.partition(":")[0]) for x in found} == expected
    assert all("tl.dot(" in linecache.getline(x.file, x.line) for x in found if x.kernel in ("summed", "computed"))
    assert report.ok, str(report)


def test_a_dot_that_missed_its_targets_instruction(report):
    found = {(x.target, x.kernel) for x in report.findings if x.kind == "emulated"}
    assert found == {("sm_90", "fp8_short"), ("sm_100", "blocks_short")}


@pytest.mark.parametrize(
    ("target", "name", "words"),
    [
        ("sm_89", "summed", "mma.sync.m16n8k32.f32.e4m3.e4m3.f32"),
        ("sm_89", "fp32", "fma"),
        ("sm_90", "fp8_tall", "wgmma.mma_async.sync.m64n32k32.f32.e4m3.e4m3"),
        ("sm_90", "fp8_short", "f32.f16.f16"),
        ("sm_100", "blocks_tall", "mxf8f6f4.block_scale"),
        ("gfx942", "plain", "v_mfma_f32_"),
    ],
)
def test_the_matrix_instruction_is_named(report, target, name, words):
    [[instruction]] = [x.instructions for x in report.kernels if (x.target, x.name) == (target, name)]
    assert words in instruction
    assert words[-8:] in str(report)
