"""Code for the checker to check, written as other projects write theirs."""

import os
import time

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def fill(x, stride):
    tl.store(x + tl.program_id(0) * stride, 1)


def small(device):
    print("noise that must not reach the report")
    fill[(8,)](torch.empty(8, 16, device=device), 16)


def huge(device):
    fill[(2**23,)](torch.empty(2**23, 4096, device=device), 4096)  # 137 GB


def sized(rows, device):
    fill[(rows,)](torch.empty(rows, 4096, device=device), 4096)


@triton.jit
def gemm(a, b, c, K, M: tl.constexpr, N: tl.constexpr, DEPTH: tl.constexpr):
    rows, cols, depth = tl.arange(0, M), tl.arange(0, N), tl.arange(0, DEPTH)
    total = tl.zeros((M, N), tl.float32)
    for k in range(0, K, DEPTH):
        left = tl.load(a + rows[:, None] * K + (k + depth)[None, :])
        total = tl.dot(left, tl.load(b + cols[None, :] * K + (k + depth)[:, None]), total)
    tl.store(c + rows[:, None] * N + cols[None, :], total)


def operands(device, dtype=torch.float16):
    a, b = (torch.empty(512, 4096, dtype=dtype, device=device) for _ in range(2))
    return a, b, torch.empty(512, 512, dtype=torch.bfloat16, device=device), 4096


def fp8_gemm(device):
    gemm[(1,)](*operands(device, torch.float8_e4m3fn), 128, 256, 128, num_warps=8, num_stages=4)


def small_fp8_gemm(device):
    gemm[(1,)](*operands(device, torch.float8_e4m3fn), 32, 32, 32)


@triton.jit
def two_products(a, b, c, K):
    rows, depth = tl.arange(0, 256), tl.arange(0, 16)
    first, second = tl.zeros((256, 256), tl.float32), tl.zeros((256, 256), tl.float32)
    for k in range(0, K, 16):
        left = tl.load(a + rows[:, None] * K + (k + depth)[None, :])
        first = tl.dot(left, tl.load(a + rows[None, :] * K + (k + depth)[:, None]), first)
        second = tl.dot(left, tl.load(b + rows[None, :] * K + (k + depth)[:, None]), second)
    tl.store(c + rows, tl.max(first, 1) + tl.max(second, 1))


def wide_accumulator(device):
    two_products[(1,)](*operands(device), num_warps=8, num_stages=1)


@triton.jit
def grouped_gemm(x, w, y, N, K, DESCRIPTOR: tl.constexpr):
    group, lanes = tl.program_id(0), tl.arange(0, 32)
    if DESCRIPTOR:
        weights = w.load([group * N, 0])
    else:
        start = w + group * N * K
        weights = tl.load(start + lanes[:, None] * K + lanes[None, :])
    block = lanes[:, None] * 32 + lanes[None, :]
    tl.store(y + block, tl.dot(tl.load(x + block), weights))


def two_load_paths(device):
    groups, N, K = 128, 4096, 5120
    x, w, y = (torch.empty(size, dtype=torch.bfloat16, device=device) for size in ((32, 32), (groups * N, K), (32, 32)))
    hopper = torch.version.hip is None and torch.cuda.get_device_capability()[0] >= 9
    grouped_gemm[(groups,)](x, TensorDescriptor.from_tensor(w, [32, 32]) if hopper else w, y, N, K, hopper)


def tuned(name, stages):
    """`gemm` under an autotuner, and under a name of its own."""
    kernel = triton.jit(gemm.fn)
    kernel.__name__ = name
    configs = [triton.Config({"M": 16, "N": 64, "DEPTH": 256}, num_stages=count) for count in stages]
    return triton.autotune(configs, ["K"], cache_results=True)(kernel)


@triton.autotune([triton.Config({"SIZE": 16}), triton.Config({"SIZE": 32})], [])
@triton.jit
def picky(x, SIZE: tl.constexpr):
    tl.static_assert(SIZE == 16, "too [bold]wide")
    tl.store(x + tl.arange(0, SIZE), 1)


def named(name):
    kernel = triton.jit(fill.fn)
    kernel.__name__ = name
    return kernel


@torch.library.custom_op("subjects::double", mutates_args=(), device_types="cuda")
def double(x: torch.Tensor) -> torch.Tensor:
    assert x.is_cuda
    with torch.cuda.device(x.device):
        named("in_custom_op")[(torch.cuda.get_device_properties(x.device).multi_processor_count,)](x, 1)
    return torch.empty(x.shape, device="cuda")


def double_backward(context, grad):
    named("in_backward")[(1,)](grad, 1)
    return grad


double.register_fake(torch.empty_like)
double.register_autograd(double_backward)


@torch.library.triton_op("subjects::wrapped", mutates_args=("x",))
def wrapped(x: torch.Tensor) -> None:
    torch.library.wrap_triton(in_triton_op)[(1,)](x, 1)


in_triton_op = named("in_triton_op")
library = torch.library.Library("subjects", "FRAGMENT")
library.define("registered(Tensor x) -> ()")
library.impl("registered", lambda x: named("in_registered_op")[(1,)](x, 1) and None, "CUDA")
library.define("in_cpp(Tensor x) -> Tensor")
torch.library.register_fake("subjects::in_cpp", lambda x: torch.empty(3, device=x.device), lib=library)


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        return cls(torch.empty(args[0].shape, device=args[0].device))


@triton.jit
def narrow_parameter(x, count: int):
    tl.store(x, count)


@triton.jit
def in_tuple(pair, nothing, unit):
    tl.store(pair[0] + tl.program_id(0) * pair[1][1] * pair[1][0] * unit, 1)


@triton.jit
def odd_range(x):
    tl.store(x + tl.arange(0, 3), 1)


@triton.jit
def bad_assembly(x):
    tl.store(x, tl.inline_asm_elementwise("no.such.instruction $0;", "=r", [], tl.int32, True, 1))


@triton.jit
def spills(x):
    pointers = x + tl.arange(0, 2048)
    block = tl.load(pointers)
    tl.store(pointers, block - tl.sum(block))


def assorted(device):
    """One run for many findings, since each run has to start Python and PyTorch."""
    x = torch.empty(2**20, device=device)
    double(x.clone().requires_grad_()).sum().backward()
    wrapped(torch.zeros(8).to("cuda:0") + torch.zeros(8).cuda())
    torch.ops.subjects.registered(x)
    tuned("some_fit", (2, 6))[(1,)](*operands(device))
    tuned("none_fits", (5, 6))[(1,)](*operands(device))
    picky[(1,)](x)
    narrow_parameter[(1,)](x, 2**31)
    in_tuple[(2**20,)]((torch.empty(2**32, device=device), (1, 4096)), None, 1)
    named("tall_grid")[(1, 65_536)](x, 1)
    named("many_warps")[(1,)](x, 1, num_warps=64)
    named("foreign_option")[(1,)](x, 1, waves_per_eu=2)
    odd_range[(1,)](x)
    bad_assembly[(1,)](x)
    spills[(1,)](x, num_warps=1, maxnreg=32)
    kernel = named("warmed_up").warmup(x, 16, grid=(1,))
    kernel._init_handles()
    kernel[(65_536 // kernel.n_regs + kernel.metadata.shared, 1, 1)](x, 16)
    count = torch.zeros(1, dtype=torch.int32, device=device)
    named("sized_by_data")[(count.item() + count.tolist()[0],)](x, 1)
    named("after_a_read")[(1,)](x, 1)
    rows = count.sum().item()  # given: 2**19 + 1
    named("sized_by_a_given_value")[(rows,)](torch.empty(rows, 4096, device=device), 4096)
    sizes = torch.empty(2, dtype=torch.int64, device=device).tolist()  # given: [3, 2**19]
    named("sized_by_given_values")[(sizes[1],)](torch.empty(sizes[1], 4096, device=device), 4096)
    said = x.device.type, str(x.device), x.is_meta, x.get_device(), x.device == device
    made = torch.tensor([1], device=x.device), x.new_tensor([1], device=device), torch.ones_like(x, device=x.device)
    made += torch.arange(3, device=device), torch.as_tensor([1], device=device), x.new_zeros(3, device=x.device)
    made += torch.randn(3, device=device), torch.full((3,), 1, device=device), torch.ones(3).to(x.device)
    with torch.device(device):
        made += torch.tensor([1]), torch.nn.Linear(2, 2).weight, torch.nn.Linear(2, 2, device="cpu").to(device).weight
    made += torch.ops.subjects.in_cpp(x), (Wrapper(x) + 1).inner
    on_gpu = said == ("cuda", "cuda:0", False, 0, True) and all(tensor.is_cuda for tensor in made)
    named("by_device")[(2**20 if on_gpu else 1,)](torch.empty(2**20, 4096, device=device), 4096)


def overflowing_configs(device):
    configs = [triton.Config({}, num_warps=warps) for warps in (1, 2, 64)]
    triton.autotune(configs, [])(fill)[(torch.ones(1, device=device).int().item(),)](
        torch.empty(2**20, 4096, device=device), 4096
    )
    bad_assembly[(1,)](torch.empty(1, device=device))  # which only the compiler's last step refuses


def analysis_goes_wrong(device):
    from anymoe.check import judge

    hopper = torch.cuda.get_device_capability() == (9, 0)
    judge.analyse = lambda *_: time.sleep(600) if hopper else 1 / 0
    small(device)


@triton.constexpr_function
def misbehave(how):
    return time.sleep(600) if how == "hang" else os.abort()


@triton.jit
def upsets_the_compiler(x, HOW: tl.constexpr):
    tl.store(x, misbehave(HOW))


def goes_wrong(device):
    """In another way on each target."""
    x = torch.empty(8, device=device)
    match torch.cuda.get_device_capability():
        case (8, 0):
            return
        case (8, 6):
            huge(device)
            raise KeyError("[red]mine")
        case (8, 9):
            os._exit(3)
        case (9, 0):
            upsets_the_compiler[(1,)](x, "hang")
        case (10, 0):
            upsets_the_compiler[(1,)](x, "abort")
        case (10, 3):
            time.sleep(600)
        case _:
            while x[0]:
                pass
