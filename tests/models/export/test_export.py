"""`anymoe export`, through the command."""

import json
import os
import shutil
import signal
from unittest import mock

import pytest
import torch
import transformers
from models.export.exports import (
    WIDE,
    assert_compressed_tensors_agrees,
    config_of,
    contents,
    decoded,
    distance,
    export,
    formats,
    logits,
    tensors_of,
)
from models.makers import SAMPLES, decode_sample, edit_config, edit_weights, quantize, stock
from torch.testing import assert_close

import anymoe
from anymoe.models.export import shards

exhaustive = pytest.mark.exhaustive
ERRORS = {"nvfp4": 0.1, "mxfp4": 0.125, "int4": 0.1, "fp8_block": 0.03, "mxfp8": 0.03}  # of normal weights


@pytest.fixture
def model(tiny, tmp_path):
    tiny("qwen3_moe", moe_intermediate_size=32, num_hidden_layers=2).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def assert_quantized(folder, out, format):
    before, after = decoded(folder), decoded(out)
    assert before.keys() == after.keys()
    packed = formats(anymoe.load(out))
    assert packed == {key: format for key in before if ".experts." in key and key.endswith("_proj")}
    for key, value in before.items():
        assert 0 < distance(after[key], value) < ERRORS[format] if key in packed else after[key].equal(value), key


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("mixtral", "nvfp4"),
        ("gpt_oss", "mxfp4"),
        ("granitemoe", "int4"),
        pytest.param("llama4_text", "fp8_block", marks=exhaustive),
        pytest.param("deepseek_v3", "mxfp8", marks=exhaustive),
    ],
)
def test_quantize_packs_the_experts_and_keeps_the_rest(tiny, tmp_path, family, format):
    sizes = WIDE | {"moe_intermediate_size": 32, "tie_word_embeddings": family == "granitemoe"}
    tiny(family, **sizes).save_pretrained(tmp_path / "model", max_shard_size="50KB")
    assert f"experts in {format}" in export(tmp_path / "model", tmp_path / "out", "--quantize", format)
    assert_quantized(tmp_path / "model", tmp_path / "out", format)
    name = {  # as the engines' loaders look for them
        "mixtral": "block_sparse_moe.experts.3.w3.weight_global_scale",
        "gpt_oss": "mlp.experts.gate_up_proj_blocks",
        "granitemoe": "block_sparse_moe.experts.3.w3.weight_packed",
        "llama4_text": "feed_forward.experts.3.up_proj.weight_scale",
        "deepseek_v3": "mlp.experts.3.up_proj.weight_scale",
    }[family]
    assert f"model.layers.0.{name}" in tensors_of(tmp_path / "out")
    assert ("lm_head.weight" in tensors_of(tmp_path / "out")) == (family != "granitemoe")


@exhaustive
@pytest.mark.parametrize(("format", "width"), [*((format, 128) for format in ERRORS), ("fp8_block", 160)])
def test_compressed_tensors_reads_every_format(tiny, tmp_path, format, width):
    tiny("qwen3_moe", hidden_size=256, moe_intermediate_size=width).save_pretrained(tmp_path / "model")
    export(tmp_path / "model", out := tmp_path / "out", "--quantize", format)
    assert_quantized(tmp_path / "model", out, format)
    assert_compressed_tensors_agrees(out)
    assert "2 of 2 stacks" in export(out, tmp_path / "again", "--quantize", format)
    assert_close(tensors_of(tmp_path / "again"), tensors_of(out), rtol=0, atol=0)
    tensors, expert = tensors_of(out), "model.layers.0.mlp.experts.1"
    if format == "fp8_block":
        assert tensors[f"{expert}.up_proj.weight_scale"].shape == ((1, 2) if width == 128 else (160, 1))
    if format == "nvfp4":
        gate, up, down = (tensors[f"{expert}.{part}_proj.weight_global_scale"] for part in ("gate", "up", "down"))
        assert (gate.shape, gate.dtype) == ((1,), torch.float32)
        assert gate == up != down


TEXT = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 2, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
VISION = {"hidden_size": 16, "num_heads": 2, "depth": 1, "patch_size": 2, "num_hidden_layers": 4}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}}
MULTIMODAL = {
    "Qwen3VLMoe": ROPE | {"num_experts": 4},
    "Ernie4_5_VLMoe": ROPE | {"moe_num_experts": 2, "moe_k": 2, "moe_intermediate_size": [64, 32]},
    "Inkling": {"n_routed_experts": 4, "head_dim": 2, "swa_head_dim": 2},
}


@exhaustive
@pytest.mark.parametrize("family", [*MULTIMODAL, "nemotron_h", "lfm2_moe"])
def test_families_that_transformers_converts_or_that_have_no_gate(tmp_path, family):
    if family in MULTIMODAL:
        config = getattr(transformers, f"{family}Config")(text_config=TEXT | MULTIMODAL[family], vision_config=VISION)
        saved = getattr(transformers, f"{family}ForConditionalGeneration")(config)
    elif family == "lfm2_moe":
        config = transformers.Lfm2MoeConfig(**TEXT, layer_types=["conv"] * 2, num_dense_layers=1, num_experts=4)
        saved = transformers.Lfm2MoeForCausalLM(config)
    else:
        config = transformers.NemotronHConfig(**TEXT, layers_block_type=["attention", "moe"], n_routed_experts=4)
        saved = transformers.NemotronHForCausalLM(config)
    saved.save_pretrained(folder := tmp_path / "model")
    export(folder, tmp_path / "plain")
    assert_close(tensors_of(tmp_path / "plain"), tensors_of(folder), rtol=0, atol=0)
    export(folder, tmp_path / "int4", "--quantize", "int4")
    assert_quantized(folder, tmp_path / "int4", "int4")
    if family not in ("Qwen3VLMoe", "Inkling"):  # the others store each matrix apart, and so have names for them
        layers = [{key.rpartition(".")[0] for key in tensors_of(each)} for each in (folder, tmp_path / "int4")]
        assert layers[0] == layers[1]
    for format in ("mxfp4", "nvfp4"):
        (packed := anymoe.load(folder, quantize=format)).save_pretrained(tmp_path / format)
        assert_close(anymoe.load(tmp_path / format).state_dict(), packed.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["nvfp4-modelopt", pytest.param("fp8-block", marks=exhaustive)])
def test_without_quantize_all_is_decoded(tmp_path, name):
    assert "all weights in bfloat16" in export(SAMPLES / name, tmp_path / "out")
    expected = tensors_of(decode_sample(SAMPLES / name, tmp_path / "plain"))
    assert_close(tensors_of(tmp_path / "out"), {key: value.bfloat16() for key, value in expected.items()})
    assert "quantization_config" not in config_of(tmp_path / "out")
    assert not (tmp_path / "out/hf_quant_config.json").exists()


@exhaustive
@pytest.mark.parametrize(("family", "apart"), [("granitemoe", True), ("gpt_oss", False)])
def test_decoded_stacks_get_the_familys_own_names(tiny, tmp_path, family, apart):
    maker, pattern = ("modelopt", "_linear") if apart else ("mxfp4", r"experts\.\w+_proj$")
    packed, plain = quantize(tiny(family, **WIDE), tmp_path, maker, pattern, apart=apart, flipped=not apart)
    export(packed, tmp_path / "out")
    assert_close(tensors_of(tmp_path / "out"), {key: value.float() for key, value in tensors_of(plain).items()})
    assert_close(logits(stock(tmp_path / "out")), logits(stock(plain)))


@exhaustive
@pytest.mark.parametrize(
    ("name", "format", "kept"),
    [
        ("nvfp4-modelopt", "nvfp4", True),
        ("fp8-block", "fp8_block", False),  # its blocks are not whole
        ("int4-awq", "int4", True),
        ("nvfp4-compressed-tensors", "nvfp4", False),  # its gate and up have different global scales
        ("int4-awq", "mxfp8", False),
    ],
)
def test_experts_in_the_format_keep_their_codes(tmp_path, name, format, kept):
    output = export(SAMPLES / name, out := tmp_path / "out", "--quantize", format)
    assert ("2 of 2 stacks" in output) == kept
    before, after = decoded(SAMPLES / name), decoded(out)
    errors = [distance(after[key], before[key]) for key in formats(anymoe.load(out))]
    assert len(errors) == 2
    assert max(errors) == 0 if kept else 0 < max(errors) < ERRORS[format]
    assert_compressed_tensors_agrees(out)


def test_the_config_tokenizer_and_licence_come_along(model, tmp_path):
    edit_config(model, a_word_of_the_makers=1)
    edit_weights(model, {"model.layers.2.eh_proj.weight": torch.ones(2, 2)})
    files = {"tokenizer.json": "{}", "LICENSE": "é", "additional_chat_templates/tools.jinja": "{{ tools }}"}
    for name, text in (files | {"optimizer.pt": "", "trainer_state.json": "{}"}).items():
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(text, "utf-16" if name.endswith(".json") else "utf-8")
    output = export(model, out := tmp_path / "a/b")
    assert "100%" in output
    assert "Left out 1 weights" in output
    assert config_of(out) == config_of(model)
    weights = set(json.loads((out / "model.safetensors.index.json").read_text())["weight_map"].values())
    assert len(weights) > 1
    others = {"config.json", "generation_config.json", "model.safetensors.index.json", "additional_chat_templates"}
    assert set(map(str, contents(out))) == {*files, *weights, *others}
    assert {name: (out / name).read_text("utf-8") for name in files} == files


def test_a_folder_is_replaced_only_when_asked(model, tmp_path):
    (model / "notes.txt").write_text("mine")
    before, weights = contents(tmp_path), decoded(model)
    assert "is not empty" in export(model, model, "--quantize", "mxfp8", status=1)
    assert "is not a folder" in export(model, model / "notes.txt", "--overwrite", status=1)
    assert contents(tmp_path) == before

    shutil.copytree(SAMPLES / "nvfp4-modelopt", other := tmp_path / "other")
    (other / "chat_template.jinja").write_text("another model's")
    for out in (other, model):
        export(model, out, "--overwrite")
        assert_close(decoded(out), weights, rtol=0, atol=0)
    assert (model / "notes.txt").exists()
    assert not (other / "chat_template.jinja").exists()


@pytest.mark.parametrize("old", [False, pytest.param(True, marks=exhaustive)])
@pytest.mark.parametrize("fault", ["disk", "sigterm", "nan"])
def test_an_export_that_fails_leaves_nothing(model, tmp_path, fault, old):
    def second_file(*arguments, usual=shards.save_file):
        if spy.call_count > 1 and fault == "disk":
            raise OSError("No space left on device")
        if spy.call_count > 1 and fault == "sigterm":
            os.kill(os.getpid(), signal.SIGTERM)
        assert old or not (tmp_path / "out").exists()
        usual(*arguments)

    if fault == "nan":
        edit_weights(model, {"model.layers.1.mlp.experts.3.up_proj.weight": torch.full((32, 32), torch.nan)})
    if old:
        shutil.copytree(SAMPLES / "fp8-block", tmp_path / "out")
    before = contents(tmp_path)
    with mock.patch.object(shards, "save_file", side_effect=second_file) as spy:
        output = export(model, tmp_path / "out", "--overwrite", status=143 if fault == "sigterm" else 1)
    assert {"disk": "No space left", "sigterm": "", "nan": "experts.gate_up_proj holds NaN"}[fault] in output
    assert contents(tmp_path) == before


def test_a_folder_that_appears_meanwhile_is_left_alone(model, tmp_path):
    def intrude(*arguments, usual=shards.save_file):
        (tmp_path / "out").mkdir(exist_ok=True)
        (tmp_path / "out/theirs").touch()
        usual(*arguments)

    with mock.patch.object(shards, "save_file", side_effect=intrude):
        assert "made by something else" in export(model, tmp_path / "out", status=1)
    assert sorted(os.listdir(tmp_path)) == ["model", "out"]
    assert os.listdir(tmp_path / "out") == ["theirs"]


@pytest.mark.parametrize(
    ("family", "format", "message"),
    [
        ("gpt_oss", "int4", "must be mxfp4 or left out"),
        ("mixtral", "mxfp4", "has rows of 16 in"),
        ("llama", "int4", "no experts"),
    ],
)
def test_what_the_config_rules_out_needs_no_weights(tiny_config, tmp_path, family, format, message):
    tiny_config(family).save_pretrained(tmp_path)
    assert message in export(tmp_path, tmp_path / "out", "--quantize", format, status=1)
    assert os.listdir(tmp_path) == ["config.json"]
