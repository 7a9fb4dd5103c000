import pytest
import torch
import transformers
from models.makers import edit_config, edit_weights
from safetensors.torch import load_file
from torch.testing import assert_close

import anymoe

TOKENS = torch.arange(3, 19).view(2, 8)
EXPERT = "model.layers.0.mlp.experts.1.down_proj.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_loads_what_was_saved(tiny, calls, tmp_path, family):
    saved = tiny(family)
    saved.save_pretrained(tmp_path, max_shard_size="20KB")
    assert_close(anymoe.load(tmp_path)(TOKENS).logits, saved(TOKENS).logits, rtol=1e-4, atol=2e-5)
    assert len(calls) == 1


def test_arguments_reach_from_pretrained(folder):
    model = anymoe.load(folder.parent, subfolder=folder.name, dtype=torch.bfloat16, num_experts_per_tok=3)
    assert (model.dtype, model.config.num_experts_per_tok) == (torch.bfloat16, 3)


@pytest.mark.parametrize("quantize", [None, "nvfp4"])
def test_no_kernels_come_from_the_hub_unasked(folder, quantize):
    assert not anymoe.load(folder, quantize=quantize).use_kernels
    assert anymoe.load(folder, quantize=quantize, use_kernels=True).use_kernels


def test_keeps_the_head_that_was_saved(tiny_config, tmp_path):
    transformers.MixtralForSequenceClassification(tiny_config("mixtral")).save_pretrained(tmp_path)
    assert type(anymoe.load(tmp_path)) is transformers.MixtralForSequenceClassification


@pytest.mark.parametrize("quantize", [None, "nvfp4"])
def test_a_config_that_names_no_class_loads_as_a_language_model(folder, quantize):
    edit_config(folder, architectures=None)
    assert type(anymoe.load(folder, quantize=quantize)) is transformers.Qwen3MoeForCausalLM


def test_a_dense_model_is_refused_before_its_weights_are_read(tiny_config, tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no experts"):
        anymoe.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.0.mlp.gate.weight": None}, r"lacks weights: model\.layers\.0\.mlp\.gate\.weight"),
        ({EXPERT: None}, r"experts\.down_proj is \[3, 32, 16\] and must be \[4, 32, 16\]"),
        ({EXPERT: torch.zeros(32, 8)}, "do not fit together"),
        ({"model.layers.0.self_attn.q_proj.weight_scale_inv": torch.ones(1, 1)}, "quantized weights.*scale_inv"),
    ],
)
def test_nothing_is_left_random_or_unscaled(folder, changes, message):
    edit_weights(folder, changes)
    with pytest.raises(ValueError, match=message):
        anymoe.load(folder)


def test_a_cut_file_is_an_error(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(OSError, match=r"model\.safetensors is a damaged or incomplete"):
        anymoe.load(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_generation_config_counts_however_it_was_saved(folder, encoding):
    file = folder / "generation_config.json"
    file.write_text('{\n"eos_token_id": [5, 7]}', encoding, newline="\r\n")
    assert anymoe.load(folder).generation_config.eos_token_id == [5, 7]
    given = transformers.GenerationConfig(eos_token_id=3)
    assert anymoe.load(folder, generation_config=given).generation_config.eos_token_id == 3
    for damaged in ('{"eos_token_id": [5,', "[5, 7]"):
        file.write_text(damaged, encoding)
        with pytest.raises(OSError, match=r"/generation_config\.json must be JSON"):
            anymoe.load(folder)


@pytest.mark.parametrize(("changes", "named"), [({"hidden_size": "32"}, "hidden_size"), ({"dtype": "bf16"}, "bf16")])
def test_a_bad_field_of_the_config_is_named(folder, changes, named):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=f"config that transformers refuses.*{named}"):
        anymoe.load(folder)


def test_an_unknown_activation_is_named(folder):
    edit_config(folder, hidden_act="swish2")
    with pytest.raises(ValueError, match="names 'swish2'"):
        anymoe.load(folder)


def test_a_name_that_the_hub_does_not_give_is_repeated(tmp_path):
    with pytest.raises(OSError, match="owner/model is not a folder, and cannot be read from the hub"):
        anymoe.load("owner/model", local_files_only=True, cache_dir=tmp_path)


def test_an_argument_of_patch_is_refused_before_anything_is_read(tmp_path):
    with pytest.raises(TypeError, match=r"precision; give it to anymoe\.patch"):
        anymoe.load(tmp_path, precision="fp8_rowwise")


@pytest.mark.parametrize("name", ["replicated", "overlap"])
def test_an_argument_of_sharding_needs_a_mesh(tmp_path, name):
    with pytest.raises(TypeError, match=f"{name} is given, but needs mesh"):
        anymoe.load(tmp_path, **{name: 1})


def test_pickled_weights_load_only_when_asked_for(folder):
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(OSError, match=r"model\.safetensors"):
        anymoe.load(folder)
    assert_close(anymoe.load(folder, use_safetensors=False).lm_head.weight, tensors["lm_head.weight"])


@pytest.mark.parametrize("quantize", [None, "nvfp4"])
def test_the_checkpoints_own_code_is_not_run(folder, quantize):
    (folder / "custom.py").write_text("raise SystemExit('the custom code ran')")
    edit_config(folder, model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(ValueError, match="trust_remote_code"):
        anymoe.load(folder, quantize=quantize)
