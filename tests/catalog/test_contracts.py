"""What every operator in the table must do. Without --exhaustive, the slow contracts are tried on the main ones."""

import dataclasses
import os

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from anymoe.catalog.operators import OPERATORS
from anymoe.formats.codes import FORMATS
from anymoe.shapes import PRESETS
from calls import LAYOUTS, moved, with_layouts
from reference import assert_matches_reference, assert_same_bits, poisoned, results

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
MAIN = ["route", "grouped_mm", "experts", "experts_adapted", "experts_nvfp4_decode", "experts_fp8", "add_rms_norm"]


def slow(*by_default, wiring=False):
    """`wiring` marks a contract of the code around the kernels. Every entry meets it on the PyTorch path, so the slow
    interpreter leaves out those that differ from one of NVFP4's only in their format."""

    def has_twin(name):
        return any(name != (twin := name.replace(format, "nvfp4")) and twin in OPERATORS for format in FORMATS)

    names = [name for name in OPERATORS if not (wiring and INTERPRETED and has_twin(name))]
    names = [pytest.param(name, marks=[] if name in by_default else pytest.mark.exhaustive) for name in names]
    return pytest.mark.parametrize("build", names, indirect=True)


@pytest.fixture(params=OPERATORS)
def build(request, device):
    if INTERPRETED and request.param.endswith("full_tiles") and request.function is not test_value_and_gradients:
        pytest.skip("it is for Hopper's kernel, which no interpreter runs")

    def make(model="qwen3-30b", tokens=24, dtype=torch.bfloat16, **sizes):
        sizes = {"hidden": 96, "intermediate": 48, "experts": 4, "top_k": min(2, PRESETS[model].top_k), **sizes}
        shape = dataclasses.replace(PRESETS[model], **sizes)
        return moved(OPERATORS[request.param].build(shape, tokens, dtype, "cpu"), device)

    return make


def test_value_and_gradients(build, dtype):
    assert_matches_reference(build(dtype=dtype))


@pytest.mark.parametrize("model", ["gpt-oss-20b", "llama4-maverick", "deepseek-v3"])
@slow(*MAIN)
def test_models_layouts(build, model):
    assert_matches_reference(build(model, tokens=48, experts=16 if model == "deepseek-v3" else 4))


def test_odd_widths(build):
    assert_matches_reference(build(tokens=19, hidden=37, intermediate=21, experts=3))


def test_no_tokens(build):
    assert_matches_reference(build("gpt-oss-20b", tokens=0))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@slow(*MAIN)
def test_any_strides(build, layout):
    assert_matches_reference(with_layouts(build("gpt-oss-20b", experts=2), lambda: layout))


@slow(*MAIN)
def test_same_bits_every_run(build, device):
    call = build("gpt-oss-20b", tokens=4096 if device.type == "cuda" else 24)
    with poisoned():
        first = results(call)
    assert_same_bits(first, results(call))


@slow(*["experts"] if INTERPRETED else MAIN, wiring=True)
def test_opcheck(build):
    """Every custom operator that the call reaches, backward included."""
    seen = {}

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "anymoe":
                seen.setdefault(op, args)
            return op(*args, **kwargs or {})

    with Record():
        results(build("gpt-oss-20b", tokens=4, hidden=32, intermediate=32, experts=2))
    assert seen
    for op, args in seen.items():
        is_gradient = op.name().endswith(("backward", "gradient"))
        args = tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), args)
        torch.library.opcheck(op, tree_map_only(torch.Tensor, torch.detach, args) if is_gradient else args)


@slow(*["experts"] if INTERPRETED else MAIN, wiring=True)
def test_one_compiled_graph_for_all_token_counts(build):
    torch.compiler.reset()
    function = build().func
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for place, tokens in enumerate((7, 16, 33)):
        call = build("gpt-oss-20b", tokens, experts=5, hidden=96, intermediate=80)
        with torch.compiler.set_stance("fail_on_recompile" if place else "default"):
            assert_matches_reference(call, compiled)


def test_inference_mode(build):
    call = build(tokens=4)
    with torch.no_grad():
        expected = tree_leaves(call())
    with torch.inference_mode():
        assert_same_bits(dict(enumerate(tree_leaves(call()))), dict(enumerate(expected)))


def test_forward_mode_is_refused_rather_than_zero(build):
    first, *rest = (call := build()).args
    with pytest.raises(NotImplementedError, match="has a tangent"):
        torch.func.jvp(lambda x: call.func(x, *rest, **call.keywords), (first.detach(),), (first.detach(),))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_second_gpu(build):
    assert_matches_reference(moved(build(), "cuda:1"))
    assert torch.cuda.current_device() == 0


@slow(*MAIN, wiring=True)
def test_activation_checkpointing(build):
    call = build()
    assert_same_bits(results(call), results(call, lambda *a, **k: checkpoint(call.func, *a, use_reentrant=False, **k)))


@pytest.mark.gpu
def test_cuda_graph_on_a_side_stream_follows_new_inputs(build):
    """A host sync would fail the capture, and a launch on another stream would be missing from it."""
    call, later = build("gpt-oss-20b"), build("gpt-oss-20b")
    results(call)

    def tensors(call):
        values = tree_leaves((call.args, call.keywords))
        buffers = [buffer for value in values if isinstance(value, torch.nn.Module) for buffer in value.buffers()]
        return [*filter(torch.is_tensor, values), *buffers]

    def step(call):
        output = call()
        output = next(filter(torch.is_floating_point, output)) if isinstance(output, tuple) else output
        leaves = [tensor for tensor in tensors(call) if tensor.requires_grad]
        return [output, *(torch.autograd.grad(output, leaves, output.detach().cos()) if leaves else ())]

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(call)
    for old, new in zip(tensors(call), tensors(later), strict=True):
        old.detach().copy_(new.detach())
    graph.replay()
    assert_same_bits(dict(enumerate(captured)), dict(enumerate(step(later))))


@pytest.mark.gpu
def test_inductor(build):
    torch.compiler.reset()
    call = build()
    assert_matches_reference(call, torch.compile(call.func, fullgraph=True))
