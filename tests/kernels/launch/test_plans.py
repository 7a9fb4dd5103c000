"""Plans, with a stand-in for the GPU and the compiler that shows what is compiled and launched."""

import contextlib
import dataclasses
import functools
import pkgutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

import triton

import anymoe
import stand_in
from anymoe import kernels
from anymoe.catalog.operators import OPERATORS
from anymoe.doctor import self_test
from anymoe.kernels.device import assume_target
from anymoe.kernels.gemm import hopper
from anymoe.ops import backend
from anymoe.ops.backend import Step
from anymoe.private.triton import entry_point
from anymoe.shapes import Shape
from anymoe.targets import TARGETS
from calls import LAYOUTS, experts_call, replace, with_layouts
from stand_in import Trace, compiled, install, launches, run

WIDE = Shape(288, 160, 4, 2)  # enough for Hopper's kernel
GPT_OSS = dataclasses.replace(WIDE, activation="gpt_oss", biased=True, transposed=True, interleaved=True)
TOKENS = (5, 1, 0, 2, 7, 16, 20, 21, 48, 129, 130, 131, 257, 300, 304, 2100, 6, 131, 1)


def step(call):
    outputs = [output for output in tree_leaves(call()) if output.requires_grad]
    leaves = [leaf for leaf in tree_leaves((call.args, call.keywords)) if getattr(leaf, "requires_grad", False)]
    if outputs:
        torch.autograd.grad(outputs, leaves, [torch.empty_like(output) for output in outputs])


def plans():
    return sum(len(step.plans) for step in backend._steps)


def compare_every_step():
    """From now on each step runs both ways. Returns the list that gets the name of each."""
    call, replay, compared = Step.__call__, Step.replay, []

    def both(self, *arguments):
        with Trace(arguments) as direct:
            direct.note(self.function(kernels, *self.grouped(arguments)))
        Step.replay = replay
        with Trace(arguments) as planned:
            planned.note(results := call(self, *arguments))
        Step.replay = lambda *_: None
        assert planned.events == direct.events, f"{self.function.__name__}:\n{self.plans[0].source}"
        assert planned.peak <= direct.peak
        compared.append(self.function.__name__)
        return results

    Step.__call__, Step.replay = both, lambda *_: None
    return compared


def sweep(target, shape, dtype, layouts, counts):
    install(target)
    compared = compare_every_step()
    for operator in OPERATORS.values():
        for tokens in counts if not operator.refuses(TARGETS[target]) else ():
            call = operator.build(shape, tokens, dtype, "cpu")
            for layout in layouts:
                step(with_layouts(call, lambda layout=layout: layout))
    return len(compared), plans()


@pytest.mark.parametrize("counts", [(5, 1, 0, 7, 21, 131, 300, 1), pytest.param(TOKENS, marks=pytest.mark.exhaustive)])
def test_planned_and_direct_calls_launch_the_same(counts):
    calls, made = run(sweep, "sm_90", WIDE, torch.bfloat16, ["contiguous"], counts)
    assert 0 < made < 0.75 * calls  # so many a call met a plan that was made for another


def as_the_doctor():
    install()
    for operator in OPERATORS.values():
        step(operator.build(self_test._SHAPE, self_test._TOKENS, torch.bfloat16, "cpu"))
    return {kernel.name for kernel, *_ in launches}


OF_HOPPER = {"hopper_gemm_kernel", "hopper_fp8_kernel", "hopper_backward_kernel", "sum_shares_kernel"}


def test_the_table_reaches_every_kernel_at_the_doctors_size():
    reached = run(as_the_doctor)
    modules = [pkgutil.resolve_name(found.name) for found in pkgutil.walk_packages(kernels.__path__, "anymoe.kernels.")]
    written = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert reached == written - (set() if hopper.ENABLED else OF_HOPPER)


@pytest.mark.parametrize(
    ("target", "shape", "dtype", "layouts"),
    [
        ("gfx942", GPT_OSS, torch.bfloat16, ["reversed"]),
        pytest.param("sm_90", GPT_OSS, torch.float16, LAYOUTS, marks=pytest.mark.exhaustive),
        pytest.param(
            "sm_120", Shape(37, 21, 3, 3, weight_input=True), torch.float32, LAYOUTS, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_they_do_on_other_targets_and_layouts(target, shape, dtype, layouts):
    assert run(sweep, target, shape, dtype, layouts, (5, 16, 150, 160, 151))[0] > 0


def count_launches():
    install()
    counts = {}
    for name, tokens, shape in KINDS:
        call = OPERATORS[name].build(shape, tokens, torch.bfloat16, "cpu")
        with Trace(()) as trace:
            step(call)
        counts[name, tokens, shape.biased] = len(trace.events)
    return list(counts.values())


KINDS = [("experts", 300, WIDE), ("experts", 20, WIDE), ("experts", 300, GPT_OSS), ("experts_prefill", 300, WIDE)]
KINDS += [(name, 300, WIDE) for name in ("experts_fp8", "experts_adapted", "experts_nvfp4", "experts_one_token")]
KINDS += [
    (name, 300, WIDE) for name in ("experts_decode", "experts_nvfp4_decode", "route", "grouped_mm", "add_rms_norm")
]


@pytest.mark.skipif(not hopper.ENABLED, reason="needs a Triton that Hopper's kernel knows")
def test_the_launches_of_each_kind_of_step():
    """PyTorch's own kernels count too."""
    assert run(count_launches) == [11, 14, 15, 5, 30, 27, 13, 2, 3, 4, 2, 8, 3]


def backward_kernels(invariant):
    install()
    with anymoe.batch_invariant(invariant):
        step(OPERATORS["experts"].build(WIDE, 300, torch.bfloat16, "cpu"))
    return {kernel.name for kernel, *_ in launches if "backward" in kernel.name}


@pytest.mark.skipif(not hopper.ENABLED, reason="needs a Triton that Hopper's kernel knows")
def test_under_batch_invariance_many_rows_get_the_backward_kernel_of_few():
    assert run(backward_kernels, False) == {"hopper_backward_kernel"}
    assert run(backward_kernels, True) == {"activation_backward_kernel"}


def new_token_counts():
    install()
    call = experts_call("cpu", tokens=1200, hidden=288, intermediate=160)

    def up_to(counts):
        for tokens in counts:
            step(functools.partial(call.func, *(tensor[:tokens] for tensor in call.args[:3]), *call.args[3:]))
            anymoe.rms_norm(torch.empty(2 + tokens % 5, tokens, 16), torch.empty(16))
        return plans(), len(compiled)

    return up_to(range(2, 1200, 20)), up_to(range(2, 1200))


def test_a_new_token_count_needs_no_new_plan_and_no_compile():
    few, every = run(new_token_counts)
    assert every[1] == few[1]
    assert every[0] <= few[0] + 3 <= 24


def many_widths():
    install()
    for width in range(1, backend.MOST_PLANS + 20):
        anymoe.rms_norm(torch.empty(2, width), torch.empty(width))
    return plans()


def test_the_plans_are_bounded():
    assert run(many_widths) == backend.MOST_PLANS


def after_a_plan():
    """What is launched, or raised, for calls that differ from a planned one in ways that are easily missed."""
    install()
    call = experts_call("cpu", torch.float32, tokens=300, trains=False)
    x = call.args[0]

    def variants(call=call):
        launches.clear()
        call()
        return [kernel for kernel, *_ in launches]

    usual = variants()
    assert variants() == usual
    torch.set_float32_matmul_precision("high")
    assert variants() != usual
    torch.set_float32_matmul_precision("highest")
    with assume_target(TARGETS["sm_86"]):
        assert variants() != usual
    assert variants(replace(call, x=torch.empty(x.numel() + 1)[1:].view_as(x))) != usual

    for lazy in (torch._neg_view(x), torch._efficientzerotensor(x.shape)):
        variants(replace(call, x=lazy))
        assert launches[2][3][0][0] not in (x.data_ptr(), 0)  # the copy into expert order reads real values
    with pytest.raises(ValueError, match=r"ids has shape \[299, 2\]"):
        replace(call, ids=call.args[1][:299])()
    with pytest.raises(TypeError, match="x is a list"):
        replace(call, x=[1.0])()
    with pytest.raises(ValueError, match="must be on meta"):
        replace(call, x=x.to("meta"))()

    def repeated(tokens):
        return functools.partial(
            call.func, *(tensor[:1].expand(tokens, -1) for tensor in call.args[:3]), *call.args[3:]
        )

    repeated(300)()
    with pytest.raises(ValueError, match="the limit is"):
        repeated(2**29 + 1)()

    assert variants() == usual
    triton.knobs.runtime.launch_enter_hook.add(print)
    stand_in.Kernel.launch_metadata = lambda *_: hooks.append("Triton's own launch")
    hooks = []
    assert variants() == usual
    assert len(hooks) == len(usual)


def test_a_plan_serves_only_the_calls_that_it_fits():
    run(after_a_plan)


def unusual_calls():
    install()
    compared, weight = compare_every_step(), torch.ones(64, dtype=torch.bfloat16)  # which a step copies to fp32

    class Labels(torch.Tensor):
        """The `backward` of a subclass turns `__torch_function__` off."""

    y = anymoe.rms_norm(torch.randn(4, 64, requires_grad=True), weight)
    (y * torch.ones(4, 64).as_subclass(Labels)).sum().backward()
    for shape in ((64,), (32,), (2, 3, 4, 64), (5, 2, 3, 64)):
        x = torch.randn(*shape[:-1], 2 * shape[-1], requires_grad=True)[..., : shape[-1]]
        step(functools.partial(anymoe.add_rms_norm, x, x.detach().contiguous(), weight[: shape[-1]]))
    assert len(compared) == 10


def test_a_subclasses_backward_and_norms_of_any_rank():
    run(unusual_calls)


def without_a_plan():
    install()
    x, weight = torch.randn(4, 64), torch.ones(64)
    with torch.autograd.forward_ad.dual_level():
        anymoe.rms_norm(x, weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="weight has no memory"):
        anymoe.rms_norm(x, weight)
    return len(launches), plans()


def test_forward_mode_runs_directly_and_a_freed_weight_is_an_error():
    assert run(without_a_plan) == (1, 0)


def in_threads():
    driver, call = install(), experts_call("cpu", tokens=400, trains=False)
    start, reads = threading.Barrier(4), {}

    def work(number):
        driver.current.stream, x = number, call.args[0].clone()
        start.wait()
        for tokens in range(100 + number, 400, 4):
            call.func(x[:tokens], call.args[1][:tokens], call.args[2][:tokens], *call.args[3:])
        reads[0, number] = [(x.data_ptr(), tokens) for tokens in range(100 + number, 400, 4)]
        return x

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    for stream, expected in reads.items():
        copies = [arguments for kernel, _, on, arguments in launches if on == stream and kernel.name == "spread_kernel"]
        assert [(x[0], tokens) for x, _, _, tokens, _ in copies] == expected


def test_threads_share_plans_and_keep_their_own_streams_and_tensors():
    run(in_threads)


def on_another_device():
    driver = install()

    @contextlib.contextmanager
    def device_index(index):
        before, driver.current.device = (
            driver.get_current_device(),
            1 if index is None else index,
        )
        yield
        driver.current.device = before

    torch.accelerator.device_index = device_index
    for _ in range(2):
        anymoe.rms_norm(torch.empty(2, 8), torch.empty(8))
    return [stream for _, _, stream, _ in launches], plans(), driver.get_current_device()


def test_the_tensors_device_is_current_during_a_launch():
    assert run(on_another_device) == ([(1, 0), (1, 0)], 1, 0)


def large_storage():
    install("gfx942")
    for storage in (torch.empty(16), torch.empty(2**29), torch.empty(16)):
        anymoe.rms_norm(storage[:16].view(2, 8), torch.empty(8))
    return [compiled.index(kernel) for kernel, *_ in launches]


def test_amd_gets_other_code_for_memory_past_2_gib():
    assert run(large_storage) == [0, 1, 0]


def two_steps(sizes, fails=False, in_a_mode=False):
    """The name of each compiled kernel, whether it was compiled ahead, and whether that was before backward."""
    install(fails=lambda kernel: fails and kernel.ahead)
    call = experts_call("cpu", **{"hidden": 272, "intermediate": 144, "experts": 3, "top_k": 3, "tokens": 300} | sizes)
    with ThreadPoolExecutor(1) as pool, triton.AsyncCompileMode(pool) if in_a_mode else contextlib.nullcontext():
        call()
        early = list(compiled)
        launches.clear()
        step(call)
        step(call)
    assert {kernel for kernel, *_ in launches} == set(compiled)
    return {(kernel.ahead, kernel in early) for kernel in compiled}, len(launches)


@pytest.mark.parametrize(
    "sizes",
    [{}, {"intermediate": 1552}, {"activation": "relu2"}, {"interleaved": True, "transposed": True, "biased": True}],
    ids=["gathered", "copied", "ungated", "as gpt-oss"],
)
def test_exactly_the_variants_of_a_step_are_compiled_side_by_side_in_its_forward_pass(sizes):
    assert run(two_steps, sizes)[0] == {(True, True)}


def test_a_variant_that_fails_ahead_is_compiled_at_its_launch():
    assert run(two_steps, {}, True) == ({(False, True), (False, False)}, run(two_steps, {})[1])


def loaded_at_the_second_try():
    from anymoe.kernels.routing.combine import combine_kernel

    triton.runtime.driver.set_active(driver := stand_in.Driver(TARGETS["sm_90"]))
    driver.launcher_cls = driver.unload_module = mock.Mock()
    driver.load_binary = mock.Mock(side_effect=[RuntimeError("out of memory"), ("module", "function", 0, 0, 1024)])
    rows, index = torch.empty(1, 16), torch.empty(1, 1, dtype=torch.int32)
    kernel = combine_kernel.warmup(rows, index, None, rows, 1, 1, 16, 16, 1, True, 1, 16, grid=(1,))
    with pytest.raises(RuntimeError, match="out of memory"):
        entry_point(kernel)
    return entry_point(kernel)[1][0]


def test_a_kernel_that_found_no_memory_to_load_in_is_loaded_later():
    assert run(loaded_at_the_second_try) == "function"


def test_a_caller_may_compile_in_threads_too():
    assert run(two_steps, {}, False, True) == run(two_steps, {})


def test_a_step_that_makes_a_tensor_behind_the_plans_back_is_an_error():
    with pytest.raises(AssertionError, match=r"a step cannot be planned with .*cos"):
        run(careless)


def careless():
    install()

    @Step
    def cosine(run, x: torch.Tensor):
        return x.cos()

    cosine(torch.ones(2))
