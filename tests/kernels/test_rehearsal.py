"""Hopper's variants are compiled ahead. A stand-in for the GPU and the compiler shows which, and what was launched."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import anymoe.ops.backend
import ranks
from anymoe.targets import TARGETS
from calls import experts_call

pytest.importorskip("triton")

import triton

from anymoe import kernels
from anymoe.check.triton_internals import _Driver

pytestmark = pytest.mark.skipif(not kernels.gemm.hopper.ENABLED, reason="needs a Triton that Hopper's kernel knows")
NARROW = {"hidden": 272, "intermediate": 144, "experts": 3, "top_k": 3, "tokens": 300}


class Kernel:
    function = packed_metadata = None

    def __init__(self, source):
        self.name, self.launches = source.fn.__name__, 0
        self.ahead = threading.current_thread() is not threading.main_thread()

    def launch_metadata(self, *_):
        return None

    def run(self, *arguments):
        self.launches += 1
        for argument in arguments:
            if isinstance(argument, torch.Tensor) and argument.dtype == torch.int32:
                argument.data.zero_()  # PyTorch will index with the sort's results


def two_steps(target, sizes, fails):
    """The name of each compiled kernel, whether it was compiled ahead, and how often it was launched."""
    compiled = []

    def compile(source, **_):
        kernel = Kernel(source)
        if fails and kernel.ahead:
            raise RuntimeError("no variant compiles in a thread")
        compiled.append(kernel)
        return kernel

    triton.runtime.driver.set_active(_Driver(TARGETS[target]))
    triton.compile = triton.compiler.compile = compile
    anymoe.ops.backend.plain = kernels
    call = experts_call("cpu", **NARROW | sizes)
    for _ in range(2):
        y = call()
        y.backward(torch.empty_like(y))
    return [(kernel.name, kernel.ahead, kernel.launches) for kernel in compiled]


def inside_a_callers_mode(*arguments):
    with ThreadPoolExecutor(1) as pool, triton.AsyncCompileMode(pool):
        return two_steps(*arguments)


def run(target="sm_90", sizes=None, fails=False, function=two_steps):
    return ranks.run(1, function, target, sizes or {}, fails, fresh=True)[0]


def launches(compiled, name):
    return sum(count for other, _, count in compiled if other == name)


@pytest.mark.parametrize(
    ("sizes", "products"),
    [({}, 6), ({"intermediate": 1552}, 6), ({"activation": "relu2"}, 6), ({"intermediate": 128}, 4),
     ({"intermediate": 1552, "interleaved": True, "transposed": True, "biased": True}, 5)],
    ids=["gathered", "copied", "ungated", "partly portable", "as gpt-oss"],
)  # fmt: skip
def test_exactly_the_variants_of_a_step_are_compiled_ahead(sizes, products):
    compiled = run(sizes=sizes)
    assert all(ahead == (name == "hopper_gemm_kernel") and count > 0 for name, ahead, count in compiled), compiled
    assert launches(compiled, "hopper_gemm_kernel") == 2 * products
    portable = launches(compiled, "ragged_rows_kernel") + launches(compiled, "ragged_reduction_kernel")
    assert portable == 2 * (6 - products + 3 * ("biased" in sizes))


def test_other_gpus_compile_nothing_ahead():
    assert {ahead for _, ahead, _ in run("sm_120")} == {False}


def test_a_variant_that_fails_ahead_is_compiled_at_its_launch():
    assert launches(run(fails=True), "hopper_gemm_kernel") == 12


def test_a_caller_may_compile_in_threads_too():
    assert launches(run(function=inside_a_callers_mode), "hopper_gemm_kernel") == 12
