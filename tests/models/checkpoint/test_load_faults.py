"""What is wrong with a packed checkpoint, or with the way it is asked for, is named."""

import shutil

import pytest
import torch
import transformers
from models.makers import CONFIGS, SAMPLES, edit_config, edit_weights, invent, write
from safetensors.torch import load_file

import anymoe

MODELOPT, COMPRESSED, FP8 = "nvfp4-modelopt", "nvfp4-compressed-tensors", "fp8-block"
EXPERTS = "model.layers.0.mlp.experts"
UP, QUERY = f"{EXPERTS}.2.up_proj.weight", "model.layers.0.self_attn.q_proj.weight"
AWQ, INT4 = "int4-awq", "int4-compressed-tensors"
MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "INT4_AWQ"}},
}


def integers(**changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128} | changes
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"0": {"weights": weights}},
    }


@pytest.fixture
def sample(tmp_path):
    return lambda name: shutil.copytree(SAMPLES / name, tmp_path / name)


def bytes_of(value, *shape, dtype=torch.float8_e4m3fn):
    return torch.full(shape, value, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize(
    ("saved", "named"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        (CONFIGS["awq"] | {"version": "GEMV"}, "version GEMV"),
        (CONFIGS["gptq"] | {"desc_act": True}, "desc_act True"),
        (CONFIGS["gptq"] | {"dynamic": {"+:.*attn.*": {"bits": 8}}}, "bits 8"),
        (CONFIGS["gptq"] | {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        (CONFIGS["gptq"] | {"group_size": 16}, "group_size 16"),
        (CONFIGS["gptq"] | {"rotation_config": {"block_size": 32}}, "a rotation_config"),
        (CONFIGS["gptq-auto-round"] | {"extra_config": {"lm_head": {"bits": 2}}}, "bits 2"),
        (CONFIGS["quark"] | {"algo_config": [{"name": "rotation"}]}, "the algorithm rotation"),
        (CONFIGS["quark"] | {"global_quant_config": {"weight": {"dtype": "int4"}}}, "dtype int4"),
        (CONFIGS["fp8"] | MIXED, "quant_algo INT4_AWQ"),
        (MIXED, "quant_algo INT4_AWQ"),
        ({"quant_method": "anymoe"}, "anymoe"),
        ({"bits": 4}, "an unnamed method"),
        (CONFIGS["modelopt"] | {"quant_algo": "NVFP4_AWQ"}, "modelopt (quant_algo NVFP4_AWQ"),
        (CONFIGS["modelopt"] | {"group_size": 32}, "group_size 32"),
        (CONFIGS["fp8"] | {"weight_block_size": [128]}, "weight_block_size [128]"),
        (CONFIGS["fp8"] | {"fmt": "e5m2"}, "fmt e5m2"),
        (integers(num_bits=8), "pack-quantized, 8-bit int by group"),
        (integers(actorder="group"), "actorder group"),
        (CONFIGS["compressed"] | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
    ],
)
def test_an_unknown_scheme_is_refused_before_the_weights_are_read(tiny_config, tmp_path, saved, named):
    tiny_config("mixtral").save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=saved)
    with pytest.raises(
        ValueError, match=r"is quantized with .* but anymoe reads only.* made from, with quantize="
    ) as error:
        anymoe.load(tmp_path)
    assert named in str(error.value)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        (MODELOPT, {f"{UP}_scale": None}, f"lacks {UP}_scale,"),
        (MODELOPT, {f"{QUERY}_scale_2": None}, f"lacks {QUERY}_scale_2,"),
        (COMPRESSED, {f"{UP}_global_scale": None}, f"lacks {UP}_global_scale,"),
        (COMPRESSED, {f"{UP}_packed": None}, f"lacks {UP}_packed,"),
        (FP8, {f"{UP}_scale_inv": None}, f"lacks {UP}_scale_inv,"),
        (FP8, {f"{QUERY}_scale_inv": None}, f"lacks {QUERY}_scale_inv,"),
        (FP8, {UP: None, f"{UP}_scale_inv": None}, f"lacks weights: {UP}"),
        (FP8, {QUERY: None, f"{QUERY}_scale_inv": None}, f"lacks weights: {QUERY}"),
        (FP8, {"model.norm.weight": None}, "lacks weights: model.norm.weight"),
        (FP8, {"model.norm.weight": torch.ones(1)}, "model.norm.weight is [1] and must be [160]"),
        (FP8, {f"{UP}_scale_inv": torch.ones(2, 1)}, f"{UP}_scale_inv is [2, 1] and must be [1, 2]"),
        (MODELOPT, {UP: bytes_of(0, 48, 72, dtype=torch.uint8)}, f"{UP} is [48, 72] and must be [48, 80]"),
        (MODELOPT, {f"{UP}_scale_2": torch.ones(48)}, f"{UP}_scale_2 is [48] and must be []"),
        (MODELOPT, {f"{UP}_scale": torch.ones(48, 10)}, f"{UP}_scale is F32 and must be F8_E4M3"),
        (FP8, {UP: torch.ones(48, 160)}, f"{UP} is F32 and must be F8_E4M3"),
        (FP8, invent("fp8", f"{EXPERTS}.4.up_proj.weight", (48, 160))[0], "experts.4.up_proj.weight, for which the 4"),
        (MODELOPT, {"model.layers.0.self_attn.q_proj.pre_quant_scale": torch.ones(160)}, "q_proj.pre_quant_scale"),
        (COMPRESSED, {f"{UP}_g_idx": torch.arange(160) % 10}, "_g_idx"),  # columns that share a scale lie apart
        (INT4, {f"{UP}_packed": None}, f"lacks {UP}_packed,"),
        (INT4, {f"{UP}_scale": torch.ones(64, 10)}, f"{UP}_scale is [64, 10] and must be [64, 5]"),
        (INT4, {f"{UP}_g_idx": torch.arange(160) % 5}, f"{UP}_g_idx puts columns that lie apart"),
        (INT4, {f"{UP}_zero_point": torch.zeros(8, 5).int()}, "zero points other than 8, but the config says"),
        (AWQ, {QUERY.replace("weight", "qzeros"): None}, "lacks model.layers.0.self_attn.q_proj.qzeros,"),
        (AWQ, {QUERY.replace("weight", "qweight"): torch.zeros(32, 128).int()}, "[32, 128] and must be [256, 16]"),
        (AWQ, {QUERY: torch.zeros(128, 256)}, f"has {QUERY}, which anymoe cannot apply"),
        (AWQ, {QUERY.replace("weight", "bias"): torch.ones(128)}, "is not zero, but the model's layer has no bias"),
        (FP8, {f"{UP}_scale": torch.ones(1)}, f"has {UP}_scale_inv, which anymoe cannot apply"),
        (FP8, {f"{UP}_scale_inv": torch.ones(48, 5)}, "[48, 5] and must be [1, 2]"),  # MXFP8's shape, in floats
        (MODELOPT, {f"{UP}_scale": bytes_of(0x7F, 48, 10)}, f"{UP} in "),
        (COMPRESSED, {f"{UP}_global_scale": torch.zeros(1)}, "global_scales holds NaN or infinity"),
    ],
    ids=lambda value: value.removeprefix("lacks ")[-40:] if isinstance(value, str) else "",
)
def test_a_faulty_tensor_is_named(sample, name, changes, named):
    folder = sample(name)
    edit_weights(folder, changes)
    with pytest.raises(ValueError, match=name) as error:
        anymoe.load(folder)
    assert named in str(error.value)


@pytest.mark.parametrize("packed", [True, False])
def test_a_cut_or_missing_shard_is_named(sample, tiny, tmp_path, packed):
    folder = sample(MODELOPT) if packed else tmp_path
    if not packed:
        tiny("mixtral").save_pretrained(folder)
    write(folder, load_file(folder / "model.safetensors"), shards=3)
    shard = folder / "model-00002-of-00003.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(OSError, match=f"{shard.name} is a damaged or incomplete"):
        anymoe.load(folder)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        anymoe.load(folder)
    (folder / "model.safetensors.index.json").write_text('{"metadata": {')
    with pytest.raises(OSError, match=r"index\.json must be JSON, but is damaged or incomplete"):
        anymoe.load(folder)


def test_modelopts_file_beside_unquantized_weights(tiny, tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    file = tmp_path / "hf_quant_config.json"
    file.write_text('{"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}}')
    anymoe.load(tmp_path)
    for text, error in (('{"quantization": {"quant_algo": "INT8"}}', ValueError), ('{"quantization": 4}', OSError)):
        file.write_text(text)
        with pytest.raises(error, match=file.name):
            anymoe.load(tmp_path)


@pytest.mark.parametrize("quantize", [None, "nvfp4"])
def test_packed_weights_that_no_config_declares(sample, quantize):
    folder = sample(FP8)
    edit_config(folder, quantization_config=None)
    with pytest.raises(ValueError, match="quantized weights that its config does not declare"):
        anymoe.load(folder, quantize=quantize)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantize": "int8"}, "quantize is 'int8', but must be one of nvfp4, mxfp4, int4, fp8_block, mxfp8"),
        ({"quantize": "nvfp4"}, "already in fp8_block, so quantize='nvfp4' must be left out"),
        ({"quantization_config": transformers.FineGrainedFP8Config()}, "quantization_config is given"),
        ({"dtype": torch.float64}, "dtype is torch.float64"),
        ({"device_map": {"": "disk"}}, "cannot be offloaded"),
    ],
)
def test_arguments_that_do_not_suit_a_packed_checkpoint(arguments, message):
    with pytest.raises(ValueError, match=message):
        anymoe.load(SAMPLES / FP8, **arguments)


def test_what_cannot_be_quantized(tiny, tmp_path):
    model = tiny("qwen3_moe")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"rows of 16 in .*down_proj, but mxfp4 needs a multiple of 32"):
        anymoe.load(tmp_path, quantize="mxfp4")
    edit_weights(tmp_path, {UP: torch.full((16, 32), torch.inf)})
    with pytest.raises(ValueError, match=f"{UP} in .* cannot be quantized"):
        anymoe.load(tmp_path, quantize="nvfp4")
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(OSError, match=r"model\.safetensors"):
        anymoe.load(tmp_path, quantize="nvfp4")
    with pytest.raises(ValueError, match="is pickled"):
        anymoe.load(tmp_path, quantize="nvfp4", use_safetensors=False)
