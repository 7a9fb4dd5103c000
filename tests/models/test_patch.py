import copy
import importlib
import logging

import pytest
import torch
import transformers
from accelerate import cpu_offload
from torch.testing import assert_close
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm

import anymoe

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
FAMILIES = ["deepseek_v2", "deepseek_v3", "qwen3_moe", "mixtral", "gpt_oss", "granitemoe", "llama4_text"]
TOKENS = torch.arange(3, 19).view(2, 8)


def logits_and_gradients(model):
    tokens = TOKENS.to(model.device)
    out = model(tokens, labels=tokens)
    out.loss.backward()
    return {"logits": out.logits} | {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match_eager(device, tiny, calls, family):
    eager = tiny(family).to(device)
    patched = anymoe.patch(copy.deepcopy(eager))
    assert_close(logits_and_gradients(patched), logits_and_gradients(eager), **CLOSE)
    assert [type(activation) for activation in calls] == [anymoe.Activation]


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
class TestBothWaysIn:
    def test_an_unknown_activation_runs_unfused(self, tiny, calls, family):
        eager = tiny(family, hidden_act="mish")
        assert_close(logits_and_gradients(anymoe.patch(copy.deepcopy(eager))), logits_and_gradients(eager), **CLOSE)
        assert [callable(activation) for activation in calls] == [True]

    def test_patching_twice_keeps_the_parameters(self, tiny, calls, family):
        model = tiny(family)
        parameters, expected = dict(model.named_parameters()), model(TOKENS).logits
        assert anymoe.patch(anymoe.patch(model)) is model
        assert {name: id(p) for name, p in model.named_parameters()} == {name: id(p) for name, p in parameters.items()}
        assert_close(model(TOKENS).logits, expected, **CLOSE)
        assert len(calls) == 1

    def test_fp8_is_near_eager_and_can_be_turned_off(self, tiny, family):
        model = tiny(family)
        expected = model(TOKENS).logits
        got = anymoe.patch(model, precision="fp8_rowwise")(TOKENS).logits
        assert 1e-3 < (got - expected).norm() / expected.norm() < 0.1
        with pytest.raises(ValueError, match="precision is 'fp8'"):
            anymoe.patch(model, precision="fp8")
        assert_close(anymoe.patch(model)(TOKENS).logits, expected, **CLOSE)

    def test_a_saved_model_is_the_stock_one(self, tiny, tmp_path, family):
        model = tiny(family)
        model.save_pretrained(tmp_path / "stock")
        anymoe.patch(model).save_pretrained(tmp_path / "patched")
        stock, patched = ({f.name: f.read_bytes() for f in (tmp_path / d).iterdir()} for d in ("stock", "patched"))
        assert "model.safetensors" in stock
        assert patched == stock

    def test_offloaded_weights(self, tiny, calls, family):
        model = tiny(family)
        expected = model(TOKENS).logits
        cpu_offload(model.model.layers[0], torch.device("cpu"))
        anymoe.patch(model)
        assert_close(model(TOKENS).logits, expected, **CLOSE)
        assert len(calls) == 1

    def test_autocast(self, tiny, family):
        eager = tiny(family, num_experts_per_tok=4)  # all of them, so that rounding cannot change the choice
        with torch.autocast("cpu", torch.bfloat16):
            got = anymoe.patch(copy.deepcopy(eager))(TOKENS).logits
        expected = eager(TOKENS).logits
        assert (got - expected).norm() < 0.03 * expected.norm()


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_a_patched_block_compiles_whole(tiny, family):
    layer = anymoe.patch(tiny(family)).model.layers[0]
    block, x = layer.feed_forward if family == "llama4_text" else layer.mlp, torch.randn(2, 8, 32)
    assert_close(torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)(x), block(x))


def test_a_multimodal_model_generates_on_anymoe(tiny_config, calls):
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_config("mixtral"), image_token_index=63)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(TOKENS, **options).logits
    assert_close(anymoe.patch(model).generate(TOKENS, **options).logits, expected, **CLOSE)
    assert len(calls) == 3
    assert set(model.get_experts_implementation().values()) == {"anymoe"}


@pytest.fixture
def logged(caplog):
    """The warnings of the `anymoe` logger, as in a process that has patched nothing yet."""
    importlib.import_module("anymoe.models.patch")._log_once.cache_clear()
    return lambda: [text for name, level, text in caplog.record_tuples if (name, level) == ("anymoe", logging.WARNING)]


def test_an_unknown_norm_is_logged_once_for_its_class(tiny, logged):
    model = tiny("mixtral", num_hidden_layers=2)
    model.model.norm, model.ours = torch.nn.LayerNorm(32), anymoe.nn.RMSNorm(32)
    anymoe.patch(model)
    for layer in model.model.layers:
        layer.input_layernorm = GemmaRMSNorm(32)
    anymoe.patch(model, norms=False)
    assert logged() == []
    anymoe.patch(anymoe.patch(model))
    assert [text.partition(",")[0] for text in logged()] == ["anymoe does not know the code of GemmaRMSNorm"]


@pytest.mark.parametrize(("family", "name"), [("mixtral", "MixtralExperts"), ("llama4_text", "SparseLlama4Experts")])
def test_an_unknown_gate_is_logged_once_for_its_class(tiny, logged, family, name):
    anymoe.patch(tiny(family), norms=False)
    assert logged() == []
    model = tiny(family, hidden_act="mish", num_hidden_layers=2)
    anymoe.patch(anymoe.patch(model, norms=False), norms=False)(TOKENS)
    assert [text.partition(",")[0] for text in logged()] == [f"anymoe does not know the gate of {name}"]


def test_a_dense_model_is_refused(tiny):
    with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
        anymoe.patch(tiny("llama"))


def test_our_own_layer_is_said_to_need_no_patching():
    with pytest.raises(ValueError, match=r"experts is an anymoe\.nn\.Experts.*needs no patching"):
        anymoe.patch(anymoe.nn.MoE(64, 32, 4, 2))


def test_a_name_is_refused():
    with pytest.raises(TypeError, match=r"anymoe\.load"):
        anymoe.patch("owner/model")


def test_a_family_outside_the_interface_is_refused(tiny):
    with pytest.raises(ValueError, match=r"cannot run .*JetMoeParallelExperts"):
        anymoe.patch(tiny("jetmoe"))


def test_one_layer_of_quantized_experts_leaves_the_whole_model_alone(tiny):
    model = tiny("mixtral", num_hidden_layers=2)
    model.model.layers[1].mlp.experts.to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.gate_up_proj is torch\.float8_e4m3fn"):
        anymoe.patch(model)
    assert model.config._experts_implementation == "eager"


def test_experts_with_a_forward_of_their_own_are_refused(tiny):
    model = tiny("mixtral")
    experts = model.model.layers[0].mlp.experts
    experts.__class__ = type("Custom", (type(experts),), {"forward": lambda self, x, ids, weights: x})
    with pytest.raises(ValueError, match=r"cannot run model\.layers\.0\.mlp\.experts \(Custom\)"):
        anymoe.patch(model)
