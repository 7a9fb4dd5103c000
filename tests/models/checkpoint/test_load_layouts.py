"""Each maker's layout against the weights that the maker's own code decodes, or that are decoded by hand."""

import functools
import re

import pytest
import torch
import transformers
from models.checkpoint.test_load_packed import EXPERTS, LINEAR, assert_same_logits, formats, linears, load, stacks
from models.makers import CONFIGS, SAMPLES, compress, edit_config, edit_weights, invent, quantize, rewrite, stock, write
from safetensors.torch import load_file
from torch.testing import assert_close

WIDE = {"hidden_size": 192, "intermediate_size": 64}
slow = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}


def assert_same_weights(model, plain, rtol=1e-6):
    exact = load(plain)
    assert_close([stack.unpack(torch.float32) for stack in stacks(model)], stacks(exact), rtol=rtol, atol=0)
    for name, module in exact.named_modules():
        if isinstance(module, torch.nn.Linear):
            assert_close(model.get_submodule(name).weight, module.weight, rtol=rtol, atol=0)


@pytest.mark.parametrize(
    ("preset", "changes", "format", "block"),
    [
        slow("W4A16", {"group_size": 32}, "int4", 32),
        ("W4A16_ASYM", {"group_size": 64}, "int4", 64),
        slow("W4A16_ASYM", {}, "int4", 128),
        ("W4A16_ASYM", {"strategy": "channel", "group_size": None}, "int4", 128),
        ("MXFP4", {}, "mxfp4", 32),
        ("MXFP8", {}, "mxfp8", 32),
        ("FP8", {}, "fp8_block", 128),
        slow("FP8_DYNAMIC", {}, "fp8_block", 128),
        ("FP8_DYNAMIC", {"strategy": "group", "group_size": 128}, "fp8_block", 128),
        slow("FP8_BLOCK", {}, "fp8_block", 128),
    ],
    ids=str,
)
def test_compressed_tensors_own_writer_and_decoder(tiny, tmp_path, preset, changes, format, block):
    saved = tiny("mixtral", hidden_size=256, intermediate_size=128, num_local_experts=2)
    packed, plain = compress(saved, tmp_path, {LINEAR: (preset, changes)})
    model = load(packed, quantize=format)
    assert_same_weights(model, plain)
    assert {(stack.format, stack.block) for stack in stacks(model)} == {(format, block)}
    assert linears(model) == ATTENTION


def test_compressed_tensors_mixed_precision(tiny, tmp_path):
    """The gate and up halves of layer 1 differ in their groups, so their stack is decoded."""
    presets = {
        r"layers\.0\..*w[13]": "MXFP4",
        r"layers\.0\..*w2": "MXFP8",
        r"w1|gate\.": ("W4A16_ASYM", {"group_size": 32}),
        "w[23]|lm_head": ("W4A16", {"group_size": 64}),
        "self_attn": "FP8_DYNAMIC",
    }
    packed, plain = compress(tiny("mixtral", num_hidden_layers=2, **WIDE), tmp_path, presets)
    model = load(packed)
    assert_same_logits(model, stock(plain))
    assert formats(model) == ["mxfp4", "mxfp8", None, "int4"]
    assert linears(model) == {*ATTENTION, "lm_head"}
    with pytest.raises(ValueError, match="already in int4 and mxfp4 and mxfp8"):
        load(packed, quantize="int4")


def test_zero_points_that_the_config_declares_must_be_there(tiny, tmp_path):
    zeros = "model.layers.0.block_sparse_moe.experts.0.w1.weight_zero_point"
    packed, _ = compress(tiny("mixtral"), tmp_path, {"w1": ("W4A16_ASYM", {"group_size": 32})})
    edit_weights(packed, {zeros: None})
    with pytest.raises(ValueError, match=f"lacks {zeros}"):
        load(packed)


def test_awq_as_compressed_tensors_reads_it():
    from compressed_tensors.entrypoints.convert import AutoAWQConverter as Awq

    model, tensors = load(SAMPLES / "int4-awq"), load_file(SAMPLES / "int4-awq" / "model.safetensors")
    for part, got in zip(("gate", "up"), stacks(model)[0].unpack(torch.float32)[1].chunk(2), strict=True):
        words, zeros, scales = (tensors[f"{EXPERTS}.1.{part}_proj.{key}"] for key in ("qweight", "qzeros", "scales"))
        codes, zeros = (fields & 15 for fields in Awq.reverse_awq_order(*Awq.unpack_awq(words, zeros, 4), 4))
        assert got.equal(((codes.view(2, 128, -1) - zeros[:, None]) * scales[:, None].float()).flatten(0, 1).T)


@pytest.mark.parametrize(
    ("family", "maker", "format", "options"),
    [
        ("mixtral", "awq", "int4", {"shards": 3}),
        ("granitemoe", "gptq", "int4", {"apart": True}),
        ("llama4_text", "gptq-v2", "int4", {"apart": True, "flipped": True}),
        ("mixtral", "gptq-symmetric", "int4", {}),
        ("mixtral", "gptq-row", "int4", {}),
        ("mixtral", "gptq-ragged", "int4", {}),
        slow("mixtral", "gptq-auto-round", "int4", {}),
        slow("mixtral", "gptq-v2-auto-round", "int4", {}),
        ("mixtral", "quark", "mxfp4", {}),
        ("mixtral", "mxfp8", "mxfp8", {}),
        slow("mixtral", "autofp8", "fp8_block", {}),
        ("mixtral", "modelopt-row", "fp8_block", {}),
        slow("granitemoe", "modelopt-row", "fp8_block", {}),
        ("llama4_text", "modelopt-row", "fp8_block", {"flipped": True}),
        ("llama4_text", "modelopt-tensor", "fp8_block", {"flipped": True}),
        ("llama4_text", "modelopt-mxfp8", "mxfp8", {"flipped": True}),
    ],
    ids=str,
)
def test_layouts_written_by_hand(tiny, tmp_path, family, maker, format, options):
    packed, plain = quantize(tiny(family, **WIDE), tmp_path, maker, LINEAR, **options)
    model = load(packed)
    assert_same_weights(model, plain)
    assert formats(model) == [format] * 2
    assert (stacks(model)[0].zeros is None) == (format != "int4" or maker == "gptq-symmetric")


def test_gptqs_words_with_a_quantized_router_and_biases_of_zeros(tiny, tmp_path):
    packed, plain = quantize(
        tiny("qwen3_moe", moe_intermediate_size=32, num_experts=8), tmp_path, "gptq", LINEAR + r"|gate\."
    )
    tensors = load_file(packed / "model.safetensors")
    tensors |= {key.replace("scales", "bias"): torch.zeros(v.shape[1]) for key, v in tensors.items() if "scales" in key}
    write(packed, tensors)
    assert_same_logits(load(packed), stock(plain))
    stem = f"{EXPERTS}.0.down_proj"
    tensors[f"{stem}.qweight"][0, 0], tensors[f"{stem}.qzeros"][0, 0] = 0xB878E654 - 2**32, 0x76757578
    tensors[f"{stem}.scales"][0, 0] = 1
    write(packed, tensors)
    assert stacks(load(packed))[1].unpack()[0, 0, :4].tolist() == [-5, -4, -3, 5]


def test_minimax_m2s_spelling_of_fp8(tmp_path):
    sizes = {
        "vocab_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 16,
    }
    config = transformers.MiniMaxM2Config(num_local_experts=4, num_experts_per_tok=2, **sizes, **WIDE)
    packed, plain = quantize(transformers.MiniMaxM2ForCausalLM(config), tmp_path, "fp8", LINEAR)
    edit_config(packed, quantization_config=CONFIGS["fp8"] | {"fmt": "float8_e4m3fn"})
    assert_same_logits(model := load(packed), stock(plain))
    assert formats(model) == ["fp8_block"] * 2


@pytest.mark.parametrize(("kind", "format"), [("fp4", "mxfp4"), ("fp8", "fp8_block")])
def test_deepseek_v4(tmp_path, kind, format):
    def encode(name, value):
        if re.search(r"\.(w[123]|wq_[ab]|wkv|wo_[ab])\.weight", name):
            return invent(f"deepseek-{kind if '.experts.' in name else 'fp8'}", name, value.shape)
        return None

    sizes = {
        "vocab_size": 32,
        "hidden_size": 160,
        "moe_intermediate_size": 64,
        "num_attention_heads": 2,
        "head_dim": 32,
    }
    sizes |= {"q_lora_rank": 32, "o_lora_rank": 16, "o_groups": 2, "n_routed_experts": 4, "num_experts_per_tok": 2}
    config = transformers.DeepseekV4Config(num_hidden_layers=1, mlp_layer_types=["moe"], expert_dtype=kind, **sizes)
    packed, plain = rewrite(transformers.DeepseekV4ForCausalLM(config), tmp_path, encode, CONFIGS["ue8m0"])
    tensors = {key.removeprefix("model."): value for key, value in load_file(packed / "model.safetensors").items()}
    assert {"layers.0.ffn.experts.0.w1.scale", "layers.0.attn.wo_a.scale", "layers.0.hc_attn_scale"} <= tensors.keys()
    write(packed, tensors | invent(f"deepseek-{kind}", "mtp.0.ffn.experts.0.w1.weight", (64, 160))[0])
    assert_same_logits(model := load(packed), stock(plain))
    assert formats(model) == [format] * 2
    assert {"q_a_proj", "o_b_proj", "gate_proj"} <= linears(model)


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_the_experts_number_after_the_projections_name(tiny, tmp_path, family):
    packed, plain = quantize(tiny(family), tmp_path, "modelopt", r"\.experts", flipped=True, apart=True)
    tensors = load_file(packed / "model.safetensors")
    moved = {re.sub(r"experts\.(\d)\.(\w+)", r"experts.\2.\1", key): value for key, value in tensors.items()}
    assert any(key.endswith("experts.up_proj.3.weight_scale_2") for key in moved)
    write(packed, moved)
    assert_same_logits(model := load(packed), stock(plain))
    assert formats(model) == ["nvfp4"] * 2
    write(packed, moved | tensors)
    with pytest.raises(OSError, match="stands for the same tensor"):
        load(packed)
