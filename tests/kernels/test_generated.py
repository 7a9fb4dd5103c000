"""What only the generated code can show, for GPUs and faults that no test here can run."""

import logging
import re

import pytest
import torch

from anymoe.catalog.operators import OPERATORS
from anymoe.shapes import Shape
from anymoe.targets import TARGETS

pytest.importorskip("triton")

import triton
from triton.tools.disasm import get_sass

import stand_in
from anymoe.kernels.addressing import describable
from anymoe.kernels.fp8.mx.choose import native

pytestmark = pytest.mark.exhaustive


def compiled(kernel_name, target, name, tokens, shapes=((544, 96, 2, 2),), precision=None):
    """The forms of some kernels that an operator launches, forward and backward. Nothing else is compiled."""
    real = triton.compile
    stand_in.install(target)
    fake, found = triton.compile, []

    def compile(source, **options):
        if re.fullmatch(kernel_name, source.fn.__name__):
            kernel = real(source, **options)
            found.append(code := dict(kernel.asm, name=kernel.name, shared=kernel.metadata.shared))
            code["tensor_memory"] = getattr(kernel.metadata, "tmem_size", 0) or 0
            code["constants"] = {source.fn.arg_names[place[0]]: value for place, value in source.constants.items()}
        return fake(source, **options)

    triton.compile = triton.compiler.compile = compile
    for shape in shapes:
        call = OPERATORS[name].build(Shape(*shape), tokens, torch.bfloat16, "cpu")
        y = call(precision=precision) if precision else call()
        if y.requires_grad:
            y.backward(torch.empty_like(y))
    assert found
    return found


def barrier_code(target, handshake=False):
    from anymoe.check.triton_internals import _Driver
    from anymoe.kernels.exchange.barrier import barrier_kernel
    from anymoe.kernels.exchange.handshake import handshake_kernel

    triton.runtime.driver.set_active(_Driver(TARGETS[target]))
    words = torch.zeros(8, dtype=torch.int64)
    if handshake:
        kernel = handshake_kernel.warmup(*[words] * 5, 0, 2, 10**10, *[0] * 6, 2, 64, num_warps=1, grid=(1,))
    else:
        kernel = barrier_kernel.warmup(words, words, 0, 2, 10**10, 64, num_warps=1, grid=(1,))
    return kernel.asm["amdgcn" if target.startswith("gfx") else "ptx"]


@pytest.mark.parametrize("target", ["gfx90a", "gfx942"])
def test_the_barrier_waits_for_its_clock_and_its_write_back(target):
    code = stand_in.run(barrier_code, target)
    assert set(re.findall(r"s_memrealtime .*\n\s*(.*)", code)) == {"s_waitcnt lgkmcnt(0)"}
    before_the_flag = code[code.index("atomic_swap") : code.index("global_store")]
    assert re.search(r"buffer_wbl2.*\n\s*s_waitcnt vmcnt\(0\)", before_the_flag)


def test_nvidias_ranks_meet_by_release_stores_and_acquire_loads():
    """GPUs that reach each other over PCIe have no atomics on each other's memory."""
    code = stand_in.run(barrier_code, "sm_120", True)
    assert not re.search(r"\s(atom|red)\.", code)
    assert code.index("st.release.sys") < code.index("ld.acquire.sys")


@pytest.mark.parametrize(("target", "uncached"), [("gfx90a", "glc"), ("gfx1201", "SCOPE_SYS")])
def test_amds_ranks_meet_by_uncached_loads_between_two_local_fences(target, uncached):
    code = stand_in.run(barrier_code, target, True)
    atomics = list(re.finditer(r"\w+_atomic_.*", code))
    assert len(atomics) == 2
    (own,) = {re.search(r"s\[\d+:\d+\]", atomic[0])[0] for atomic in atomics}  # one base for all lanes: `state`
    assert re.search(rf"_load_\w+ .*{re.escape(own)}.*(0x8|offset:8)", code[: atomics[0].start()])  # the fault's word
    waits = re.findall(r"global_load_\w+ v\S+ v\S+ off.*", code[atomics[0].end() : atomics[1].start()])
    assert waits
    assert all(uncached in load for load in waits)


def test_the_portable_packed_kernel_keeps_off_hoppers_asynchronous_instructions():
    """Triton would let one step overwrite the weights that the step before is still multiplying by."""
    for forms in stand_in.run(compiled, "packed_rows_kernel", "sm_90", "experts_nvfp4", 300):
        assert "wgmma" not in forms["ptx"]
        assert "mma.sync" in forms["ptx"]


@pytest.mark.parametrize("format", ["nvfp4", "int4", "fp8_block"])
def test_decoded_weights_stay_in_registers(format):
    """They would go through shared memory if `run_of` guessed wrong for this Triton."""
    for forms in stand_in.run(compiled, "packed_rows_kernel", "sm_90", f"experts_{format}_decode", 1):
        assert not re.search(r"local_alloc %|convert_layout .*dot_op", forms["ttgir"])


def assert_sums_start_afresh(ttgir):
    """No product takes its accumulator from the step before. Triton may split one step's product in two."""
    accumulators = re.findall(r"(?:tt\.dot|warp_group_dot) %\S+, %\S+, (%[\w#]+)", ttgir)
    assert accumulators
    assert all(re.search(rf"{name} = (arith.constant dense<0|tt.dot )", ttgir) for name in accumulators)


@pytest.mark.parametrize("target", ["sm_89", "sm_90"])
def test_fp8_steps_are_added_outside_the_tensor_cores(target):
    for forms in stand_in.run(
        compiled, "ragged_(rows|reduction)_kernel", target, "grouped_mm_fp8", 300, [(128, 128, 2, 2)]
    ):
        assert ".e4m3.e4m3" in forms["ptx"]
        assert_sums_start_afresh(forms["ttgir"])


def test_hoppers_fp8_kernel_has_registers_for_its_second_accumulator():
    """Short of them, ptxas spills and waits after every instruction instead of every four."""
    for forms in stand_in.run(compiled, "hopper_fp8_kernel", "sm_90", "scaled_grouped_mm", 300, [(544, 256, 2, 2)]):
        sass = get_sass(forms["cubin"])
        assert sass.count("QGMMA") >= 4 * sass.count("WARPGROUP.DEPBAR") > 0
        assert sass.count("STL") < 32  # Triton 3.9 spills a few counters, outside the sum's loop


def assert_fits(forms, target):
    assert forms["shared"] <= TARGETS[target].shared_memory
    assert forms["tensor_memory"] <= TARGETS[target].tensor_memory


@pytest.mark.parametrize("target", [name for name, target in TARGETS.items() if target.microscaling])
def test_mxfp8_gets_the_block_scaled_instruction_in_every_tile(target):
    """Where it cannot have it, Triton takes bf16 in silence."""
    if reason := TARGETS[target].too_old(triton.__version__):
        pytest.skip(reason)
    widths = {128, 256} if TARGETS[target].tensor_memory else {128}
    shapes = [(width, width, 2, 2) for width in widths]
    found = stand_in.run(compiled, "mx_(rows|reduction)_kernel", target, "grouped_mm", 300, shapes, "mxfp8")
    assert len({(forms["name"], forms["constants"]["COLS"]) for forms in found}) == 2 * len(widths)
    for forms in found:
        used = re.findall(r"(?:tcgen05\.mma|mma\.sync|v_mfma)\S*", forms.get("ptx") or forms["amdgcn"])
        assert {"block_scale" in name or "mfma_scale" in name for name in used} == {native(TARGETS[target])}
        assert_fits(forms, target)


def said_of_mxfp8(target):
    stand_in.install(target)
    messages = []
    logging.getLogger("anymoe").addFilter(lambda record: messages.append(record.getMessage()))
    for width in (32, 64):
        y = OPERATORS["experts_in_mxfp8"].build(Shape(width, 32, 2, 2), 8, torch.bfloat16, "cpu")()
        y.backward(torch.empty_like(y))
    return messages


def test_only_a_gpu_that_emulates_mxfp8_says_so_and_once():
    (message,) = stand_in.run(said_of_mxfp8, "sm_90")
    assert "emulates MXFP8 on sm_90" in message
    assert stand_in.run(said_of_mxfp8, "sm_100") == []


def test_blackwells_products_have_separate_warps_and_four_stages_without_spills():
    for forms in stand_in.run(compiled, "ragged_(rows|reduction)_kernel", "sm_100", "experts", 300, [(256, 256, 2, 2)]):
        assert "ttg.warp_specialize(" in forms["ttgir"]
        assert re.search(r"memdesc<4x(\d+x)+bf16", forms["ttgir"])
        assert "UTCHMMA" in (sass := get_sass(forms["cubin"]))
        assert "STL" not in sass
        assert_fits(forms, "sm_100")


def test_small_tensors_take_pointers_on_blackwell():
    small, large = torch.empty(255, 256, dtype=torch.bfloat16), torch.empty(256, 256, dtype=torch.bfloat16)
    assert describable(TARGETS["sm_90"], small)
    for name in ("sm_100", "sm_103", "sm_120"):
        assert describable(TARGETS[name], large)
        assert not describable(TARGETS[name], large, small)
