"""Packed checkpoints against the same models with their weights decoded by hand."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from models.makers import CONFIGS, SAMPLES, decode_sample, edit_config, edit_weights, invent, quantize, stock
from safetensors.torch import load_file
from torch.testing import assert_close

import anymoe
from anymoe.formats import pack
from anymoe.nn.linear import PackedLinear
from anymoe.nn.stacks import find_stacks, stacks_of

TOKENS = torch.arange(3, 19).view(2, 8)
FORMATS = {"nvfp4-modelopt": "nvfp4", "nvfp4-compressed-tensors": "nvfp4", "fp8-block": "fp8_block"}
FORMATS |= {"int4-awq": "int4", "int4-gptq": "int4", "int4-compressed-tensors": "int4", "mixed-modelopt": "nvfp4"}
WIDE = {"hidden_size": 64, "intermediate_size": 32}
LINEAR = r"experts|_linear|self_attn.*proj|shared_expert"
EXPERTS = "model.layers.0.mlp.experts"


def load(folder, **arguments):
    return anymoe.load(folder, **{"dtype": torch.float32} | arguments)


@torch.no_grad()
def assert_same_logits(model, expected, tolerance=2e-5):
    got, exact = (m(input_ids=TOKENS.to(m.device)).logits.cpu().float() for m in (model, expected))
    errors = (got - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert errors.max() < tolerance, errors


def stacks(model):
    return [stack for entry in find_stacks(model).values() for stack in stacks_of(*entry)[:2]]


def formats(model):
    return [getattr(stack, "format", None) for stack in stacks(model)]


def linears(model):
    return {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, PackedLinear)}


@pytest.fixture
def sample(tmp_path):
    return lambda name: shutil.copytree(SAMPLES / name, tmp_path / "a model")


@pytest.mark.parametrize("name", FORMATS)
def test_the_makers_samples(tmp_path, name):
    model = load(SAMPLES / name)
    assert_same_logits(model, stock(decode_sample(SAMPLES / name, tmp_path)))
    assert formats(model) == [FORMATS[name]] * 2
    assert linears(model) == (set() if name == "nvfp4-compressed-tensors" else {"q_proj", "k_proj", "v_proj", "o_proj"})
    assert not any(module.training for module in model.modules())


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_the_makers_samples_on_the_gpu(tmp_path, name):
    exact = stock(decode_sample(SAMPLES / name, tmp_path))
    # The last one offloads what is not packed, and so runs under accelerate's hooks.
    offloading = {"model.embed_tokens": "cpu", "model.layers": 0, "model.norm": 0, "model.rotary_emb": 0, "lm_head": 0}
    for device_map in ("cuda", "auto", offloading):
        model = load(SAMPLES / name, device_map=device_map)
        assert {stack.device.type for stack in stacks(model)} == {"cuda"}, device_map
        got = model(TOKENS.cuda()).logits.cpu()
        assert_close(got, exact(TOKENS).logits, rtol=1e-3, atol=1e-4, msg=lambda text, d=device_map: f"{d}: {text}")
    every = {"num_experts_per_tok": exact.config.num_experts}  # rounding cannot change this choice
    model = anymoe.load(SAMPLES / name, device_map="cuda", **every)
    edit_config(tmp_path, **every)
    assert_same_logits(model, stock(tmp_path), 0.03)


@pytest.mark.parametrize(
    ("family", "maker", "options"),
    [
        ("mixtral", "modelopt", {"shards": 3}),
        ("mixtral", "compressed", {}),
        ("mixtral", "compressed-fp8", {}),
        ("granitemoe", "modelopt", {"apart": True}),
        ("granitemoe", "ue8m0", {}),
        ("gpt_oss", "mxfp4", {"flipped": True, "shards": 2}),
        ("gpt_oss", "modelopt", {"flipped": True}),
        ("llama4_text", "fp8", {"flipped": True}),
        ("llama4_text", "compressed", {"flipped": True, "apart": True}),
    ],
)
def test_families(tiny, tmp_path, family, maker, options):
    pattern = r"experts\.\w+_proj$" if family == "gpt_oss" else LINEAR
    packed, plain = quantize(tiny(family, **WIDE), tmp_path, maker, pattern, **options)
    model = load(packed)
    assert_same_logits(model, stock(plain))
    assert all(formats(model))


def test_deepseek_with_ragged_blocks_and_a_layer_for_drafting(tiny, tmp_path):
    sizes = {"hidden_size": 160, "moe_intermediate_size": 144, "kv_lora_rank": 136, "first_k_dense_replace": 1}
    packed, plain = quantize(tiny("deepseek_v3", num_hidden_layers=3, **sizes), tmp_path, "fp8", "_proj")
    for folder in (packed, plain):
        edit_config(folder, num_hidden_layers=2, num_nextn_predict_layers=1)
    edit_weights(packed, invent("fp8", "model.layers.2.eh_proj.weight", (160, 320))[0])
    model = load(packed)
    assert_same_logits(model, stock(plain))
    assert formats(model) == ["fp8_block"] * 2
    assert {"kv_a_proj_with_mqa", "gate_proj"} <= linears(model)
    assert model.model.layers[1].mlp.gate.e_score_correction_bias.dtype == torch.float32


def test_a_multimodal_model_with_the_scheme_in_its_text_config(tiny_config, tmp_path):
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny_config("mixtral"), image_token_index=63)
    packed, plain = quantize(transformers.LlavaForConditionalGeneration(config), tmp_path, "modelopt", LINEAR)
    text = config.text_config.to_dict() | {"quantization_config": CONFIGS["modelopt"]}
    edit_config(packed, quantization_config=None, text_config=text)
    model = load(packed)
    assert_same_logits(model, stock(plain))
    assert formats(model) == ["nvfp4"] * 2
    assert "out_proj" in linears(model)  # the vision tower's, which has a bias


TEXT = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 2, "moe_intermediate_size": 48, "num_experts_per_tok": 2}
VISION = {"hidden_size": 16, "num_heads": 2, "depth": 1, "patch_size": 2, "num_hidden_layers": 4}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}}


@pytest.mark.parametrize(
    ("family", "text", "pattern"),
    [
        ("Qwen3VLMoe", ROPE | {"num_experts": 4}, "experts"),
        # Two sets of experts in one list, and routers that transformers transposes
        (
            "Ernie4_5_VLMoe",
            ROPE | {"moe_num_experts": 2, "moe_k": 2, "moe_intermediate_size": [48, 16]},
            r"experts|gate\.weight$",
        ),
        (
            "Inkling",
            {"n_routed_experts": 4, "head_dim": 2, "swa_head_dim": 2},
            r"mlp\.experts",
        ),  # gate and up alternate in the files
    ],
)
def test_layouts_that_transformers_converts(tmp_path, family, text, pattern):
    config = getattr(transformers, f"{family}Config")(text_config=TEXT | text, vision_config=VISION)
    saved = getattr(transformers, f"{family}ForConditionalGeneration")(config)
    packed, plain = quantize(saved, tmp_path, "fp8", pattern)
    if family == "Qwen3VLMoe":  # as Qwen publishes them; transformers saves them as it holds them
        tensors = {key: value.mT for key, value in load_file(packed / "model.safetensors").items() if "experts" in key}
        assert tensors["model.language_model.layers.0.mlp.experts.down_proj"].shape == (4, 48, 64)
        edit_weights(packed, tensors)
    model, exact = load(packed), load(plain)
    assert_close([stack.unpack(torch.float32) for stack in stacks(model)], stacks(exact))
    for name, parameter in model.named_parameters():
        assert_close(parameter, exact.get_parameter(name))


def test_quantized_routers_and_tied_embeddings_are_decoded(tiny, tmp_path):
    saved = tiny("llama4_text", tie_word_embeddings=True)
    packed, plain = quantize(saved, tmp_path, "compressed", "router|embed_tokens")
    model = load(packed)
    assert_same_logits(model, stock(plain))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path / "again")  # nothing is packed, so it is an ordinary model
    assert_same_logits(stock(tmp_path / "again"), stock(plain))


def test_ignored_layers_stay_as_they_are(tiny, tmp_path):
    """All of layer 0, and one matrix of layer 1, whose stack can then have no one format."""
    pattern = r"layers\.1\..*experts\.(?!3\.down)|layers\.2.*(experts|q_proj)"
    packed, plain = quantize(tiny("qwen3_moe", num_hidden_layers=3), tmp_path, "modelopt", pattern)
    ignore = ["model.layers.0*", "model.layers.1.self_attn*", "model.layers.1.mlp.experts.3.down_proj"]
    edit_config(packed, quantization_config=CONFIGS["modelopt"] | {"ignore": ignore})
    model = load(packed)
    assert_same_logits(model, stock(plain))
    assert formats(model) == [None, None, "nvfp4", None, "nvfp4", "nvfp4"]
    assert linears(model) == {"q_proj"}


def test_modelopts_own_file_is_enough_and_cache_scales_are_unused(sample):
    folder = sample("nvfp4-modelopt")
    edit_config(folder, quantization_config=None)
    saved = json.loads((folder / "hf_quant_config.json").read_text())
    saved["quantization"]["kv_cache_quant_algo"] = "FP8"
    (folder / "hf_quant_config.json").write_text(json.dumps(saved, indent=1), "utf-8-sig", newline="\r\n")
    attention = "model.layers.0.self_attn"
    edit_weights(folder, {f"{attention}.{key}": torch.tensor(9.0) for key in ("k_proj.k_scale", "v_scale")})
    assert load(folder)(TOKENS).logits.equal(load(SAMPLES / "nvfp4-modelopt")(TOKENS).logits)


@pytest.mark.parametrize("maker", ["modelopt", "compressed"])
def test_global_scales_multiply_or_divide_and_are_each_projections_own(tiny, tmp_path, maker):
    packed, _ = quantize(tiny("qwen3_moe", moe_intermediate_size=32), tmp_path, maker, "experts")
    changes = {}
    for part, code, scale, factor in (("gate", 0x22, 1, 2), ("up", 0x22, 1, 8), ("down", 0x77, 448, 1 / 2688)):
        name, codes = f"{EXPERTS}.0.{part}_proj.weight", torch.full((32, 16), code, dtype=torch.uint8)
        changes[f"{name}_scale"] = torch.full((32, 2), scale).to(torch.float8_e4m3fn)
        if maker == "modelopt":
            changes |= {name: codes, f"{name}_scale_2": torch.tensor(float(factor))}
        else:
            changes |= {f"{name}_packed": codes, f"{name}_global_scale": torch.tensor([1 / factor])}
    edit_weights(packed, changes)
    experts = load(packed).get_submodule(EXPERTS)
    assert_close(experts.down_proj.unpack(torch.float32)[0], torch.ones(32, 32))
    y = experts(torch.full((1, 32), 1 / 32), torch.tensor([[0]]), torch.ones(1, 1))
    assert_close(y / 32, torch.full((1, 32), 14.0928), rtol=1e-5, atol=0)  # silu(2) * 8


@pytest.mark.parametrize("scale", [torch.ones(1, 1), torch.ones(1, 1).bfloat16(), "e8m0", "bytes"], ids=str)
def test_fp8_bytes_are_e4m3fn_under_every_type_of_scale(tiny, tmp_path, scale):
    if isinstance(scale, str):
        scale = torch.full((1, 1), 127, dtype=torch.uint8).view(
            torch.uint8 if scale == "bytes" else torch.float8_e8m0fnu
        )
    packed, _ = quantize(tiny("qwen3_moe"), tmp_path, "fp8", "experts")
    codes = torch.tensor([0x00, 0x80, 0x38, 0x7E], dtype=torch.uint8).repeat(32, 4).view(torch.float8_e4m3fn)
    name = f"{EXPERTS}.2.down_proj.weight"
    edit_weights(packed, {name: codes, f"{name}_scale_inv": scale})
    assert load(packed).get_submodule(EXPERTS).down_proj.unpack()[2, 31, :4].tolist() == [0, 0, 1, 448]


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("mixtral", "nvfp4"),
        ("gpt_oss", "mxfp4"),
        ("granitemoe", "fp8_block"),
        ("llama4_text", "int4"),
        ("mixtral", "mxfp8"),
    ],
)
def test_quantize_packs_the_experts_alone(device, tiny, tmp_path, family, format):
    saved = tiny(family, **WIDE)
    saved.save_pretrained(tmp_path, max_shard_size="50KB")
    model = load(tmp_path, quantize=format, device_map=device)
    for got, stack in zip(stacks(model), stacks(anymoe.patch(saved)), strict=True):
        assert_close(got.state_dict(), pack(stack.to(device), format).state_dict(), rtol=0, atol=0)
        stack.detach().copy_(got.unpack(torch.float32))
    saved.set_experts_implementation("eager")
    assert_same_logits(model, saved, 1e-4)
    assert not linears(model)


def test_auto_device_map_counts_packed_bytes():
    folder = SAMPLES / "nvfp4-modelopt"
    size = load(folder).get_memory_footprint()
    assert formats(load(folder, device_map="auto", max_memory={"cpu": size})) == ["nvfp4"] * 2
    with pytest.raises(ValueError, match="on 'disk', but packed models cannot be offloaded"):
        load(folder, device_map="auto", max_memory={"cpu": size // 2})


def test_a_device_map_may_offload_what_is_not_packed(tiny, tmp_path):
    packed, plain = quantize(tiny("mixtral"), tmp_path, "modelopt", f"{LINEAR}|lm_head")
    held = dict.fromkeys(["model.layers", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    model = load(packed, device_map=held | {"model.embed_tokens": "disk"}, offload_folder=tmp_path / "offloaded")
    assert model.model.embed_tokens.weight.is_meta
    assert (type(model.lm_head), model.lm_head._hf_hook.execution_device) == (PackedLinear, "cpu")
    assert_close(model(TOKENS).logits, stock(plain)(TOKENS).logits, rtol=1e-4, atol=2e-5)


def test_a_packed_model_is_patched_copied_and_trained(tmp_path):
    exact = stock(decode_sample(SAMPLES / "fp8-block", tmp_path / "plain"))
    model = copy.deepcopy(load(SAMPLES / "fp8-block"))
    with pytest.raises(ValueError, match=r"must be None, since .*gate_up_proj is packed as fp8_block"):
        anymoe.patch(model, precision="fp8_rowwise")
    for each in (anymoe.patch(model), exact):
        each(TOKENS, labels=TOKENS).loss.backward()
    assert_close(model.model.embed_tokens.weight.grad, exact.model.embed_tokens.weight.grad, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text"])
def test_adapters_of_transposed_families_merge_as_the_manual_says(tiny, tmp_path, family):
    packed, plain = quantize(tiny(family, **WIDE), tmp_path, "mxfp4", r"experts\.\w+_proj$", flipped=True)
    model, merged = load(packed), stock(plain)
    anymoe.nn.add_adapters(model, 2, alpha=1)
    for name, parameter in model.named_parameters():
        if name.endswith(("gate_up_b", "down_b")):
            torch.nn.init.normal_(parameter)
    anymoe.nn.save_adapters(model, tmp_path / "adapters")
    saved, [experts] = load_file(tmp_path / "adapters"), find_stacks(model)
    for part in ("gate_up", "down"):
        a, b, scale = (saved[f"{experts}.adapter.{key}"] for key in (f"{part}_a", f"{part}_b", "scale"))
        merged.get_parameter(f"{experts}.{part}_proj").data += (scale * b @ a).mT
    assert_same_logits(model, merged)


def test_adapters_are_never_dropped_in_silence(tiny, tmp_path):
    model = anymoe.patch(tiny("mixtral"))
    anymoe.nn.add_adapters(model, 2)
    experts, arguments = model.get_submodule(EXPERTS), (torch.randn(1, 32), torch.tensor([[1]]), torch.ones(1, 1))
    assert_close(torch.compile(experts, fullgraph=True, backend="eager")(*arguments), experts(*arguments))
    model.save_pretrained(tmp_path)
    assert_close(load(tmp_path).state_dict(), model.state_dict())
    model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="has an adapter, which only anymoe runs"):
        model(TOKENS)


def test_arguments_reach_the_config_and_from_pretrained(capsys):
    model = anymoe.load(SAMPLES, subfolder="fp8-block", num_experts_per_tok=3, attn_implementation="eager")
    config = model.config
    assert (model.dtype, config.num_experts_per_tok, config._attn_implementation) == (torch.bfloat16, 3, "eager")
    assert "Loading experts: 100%" in capsys.readouterr().err


def test_transformers_can_still_expand_the_files(tiny, tmp_path):
    for family, maker, pattern, kind in (
        ("qwen3_moe", "fp8", "experts", transformers.FineGrainedFP8Config),
        ("gpt_oss", "mxfp4", r"experts\.\w+_proj$", transformers.Mxfp4Config),
    ):
        packed, plain = quantize(tiny(family, **WIDE), tmp_path / maker, maker, pattern, flipped=True)
        model = anymoe.load(packed, quantization_config=kind(dequantize=True), dtype=torch.bfloat16)
        assert_close(model.state_dict(), stock(plain, torch.bfloat16).state_dict())


def test_from_pretrained_is_left_as_it_was():
    registry = transformers.quantizers.auto
    for table, ours in ((registry.AUTO_QUANTIZER_MAPPING, ["anymoe"]), (registry.AUTO_QUANTIZATION_CONFIG_MAPPING, [])):
        assert [name for name, kind in table.items() if kind.__module__.startswith("anymoe")] == ours
    model = transformers.AutoModelForCausalLM.from_pretrained(SAMPLES / "fp8-block", device_map="cpu")
    assert type(model.get_submodule(EXPERTS).down_proj) is torch.nn.Parameter


def test_another_implementation_is_refused_until_patched_again():
    model = load(SAMPLES / "nvfp4-modelopt")
    expected = model(TOKENS).logits
    model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="Qwen3MoeExperts is packed, which only anymoe runs"):
        model(TOKENS)
    assert_close(anymoe.patch(model)(TOKENS).logits, expected)
