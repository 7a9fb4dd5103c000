import copy
import functools
import pickle

import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import remove_hook_from_module
from torch.testing import assert_close
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssRMSNorm
from transformers.models.llama4.modeling_llama4 import Llama4TextRMSNorm
from transformers.models.mixtral.modeling_mixtral import MixtralRMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

import anymoe
from anymoe.models.norms import replace_norm

TOKENS = torch.arange(3, 19).view(2, 8)
KNOWN = [MixtralRMSNorm, GptOssRMSNorm, Llama4TextRMSNorm]


@pytest.fixture
def fused(monkeypatch):
    """The weight of each call that models make to `anymoe.rms_norm`."""
    seen = []

    def spy(x, weight, eps):
        seen.append(weight)
        return anymoe.rms_norm(x, weight, eps)

    monkeypatch.setattr(anymoe.models.norms, "rms_norm", spy)
    return seen


def pair(kind, size=32):
    """A norm with a random weight and a large eps, and a copy that has been offered for replacement."""
    stock = kind(size, 0.3)
    torch.nn.init.normal_(stock.weight)
    patched = copy.deepcopy(stock)
    replace_norm(patched)
    return stock, patched


@pytest.mark.parametrize(
    ("family", "norms"), [("deepseek_v3", 5), ("qwen3_moe", 5), ("gpt_oss", 3), ("granitemoe", 3), ("llama4_text", 3)]
)
def test_patch_reaches_every_norm_unless_told_not_to(tiny, fused, family, norms):
    model = tiny(family)
    expected = anymoe.patch(model, norms=False)(TOKENS).logits
    assert fused == []
    assert_close(anymoe.patch(anymoe.patch(model))(TOKENS).logits, expected, rtol=1e-4, atol=2e-5)
    assert len(fused) == norms


@pytest.mark.parametrize("kind", KNOWN)
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
def test_values_and_output_dtypes_stay(fused, kind, dtype, weight_dtype):
    stock, patched = (norm.to(weight_dtype) for norm in pair(kind))
    x = torch.randn(2, 3, 32, dtype=dtype)
    assert_close(patched(x), stock(x), rtol=2 * torch.finfo(dtype).eps + 1e-6, atol=1e-5)
    assert len(fused) == 1


class Doubled(MixtralRMSNorm):
    @functools.wraps(MixtralRMSNorm.forward)
    def forward(self, hidden_states):
        return 2 * super().forward(hidden_states)


class Centred(Llama4TextRMSNorm):
    def _norm(self, x):
        return super()._norm(x - x.mean(-1, keepdim=True))


@pytest.mark.parametrize("kind", [GemmaRMSNorm, torch.nn.LayerNorm, Doubled, Centred])
def test_other_formulas_are_left(kind):
    assert type(pair(kind)[1]) is kind


def test_a_gated_norm_and_a_forward_set_on_the_object_are_left():
    gated, chosen = Qwen3NextRMSNormGated(32), MixtralRMSNorm(32)
    chosen.forward = torch.tanh
    replace_norm(gated)
    replace_norm(chosen)
    assert (type(gated), type(chosen), chosen.forward) == (Qwen3NextRMSNormGated, MixtralRMSNorm, torch.tanh)


@pytest.mark.parametrize(("size", "dtype"), [((3, 32), torch.float32), (1, torch.float32), (32, torch.float64)])
def test_inputs_that_only_the_models_code_takes(fused, size, dtype):
    stock, patched = pair(MixtralRMSNorm, size)
    x = torch.randn(2, 3, 32, dtype=dtype)
    assert torch.equal(patched(x), stock(x))
    assert torch.equal(patched(hidden_states=x), stock(x))
    assert fused == []


def test_hooks_and_copies_stay(fused):
    stock, patched = pair(MixtralRMSNorm)
    x = torch.randn(3, 32)
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert_close(twin(x), stock(x))
        assert fused.pop() is twin.weight is not patched.weight
    stock.register_forward_hook(lambda module, inputs, output: -output)
    replace_norm(stock)
    assert isinstance(stock, MixtralRMSNorm)
    assert_close(stock(x), -patched(x))
    assert len(fused) == 2


@pytest.mark.parametrize("removed", [False, True])
def test_offloaded_weights(fused, removed):
    norm, x = pair(MixtralRMSNorm)[0], torch.randn(3, 32)
    expected = norm(x)
    cpu_offload(norm, torch.device("cpu"))
    if removed:
        remove_hook_from_module(norm)
    replace_norm(norm)
    assert_close(norm(x), expected)
    assert (len(fused), norm.weight.is_meta) == (1, not removed)


def test_a_compiled_norm_stays_the_operator():
    stock, patched = pair(MixtralRMSNorm)
    x, targets = torch.randn(3, 32), []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    with torch.no_grad():
        assert_close(torch.compile(patched, backend=backend, fullgraph=True, dynamic=True)(x), stock(x))
    assert "anymoe.rms_norm.default" in targets
