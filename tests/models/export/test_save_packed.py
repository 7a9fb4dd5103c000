"""`save_pretrained` of packed models, whole and sharded."""

import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from models.export.exports import (
    WIDE,
    assert_compressed_tensors_agrees,
    config_of,
    contents,
    formats,
    logits,
    tensors_of,
)
from models.makers import SAMPLES, edit_weights, write
from parallel.test_shard_wrappers import everyone, grid
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import anymoe
import ranks
from anymoe.formats import Packed, pack
from anymoe.models.export import shards
from anymoe.nn.linear import PackedLinear

ranks.preload("anymoe.models")
exhaustive = pytest.mark.exhaustive


def assert_comes_back(model, folder, method, **options):
    """`method` is the config's, which only a maker's layout has."""
    model.save_pretrained(folder, **options)
    assert config_of(folder)["quantization_config"].get("quant_method") == method
    again = anymoe.load(folder)
    assert formats(again) == formats(model) != {}
    assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert logits(again).equal(logits(model))


def with_zeros(weight, group, most=15):
    E, N, K = weight.shape
    codes, scales = torch.randint(256, (E, N, K // 2), dtype=torch.uint8), torch.randn(E, N, K // group).half() / 30
    return Packed("int4", codes, scales, zeros=torch.randint(most + 1, scales.shape, dtype=torch.uint8))


def put(module, attribute, format):
    weight = getattr(module, attribute).detach()
    weight = weight.mT if getattr(module, "is_transposed", True) else weight
    delattr(module, attribute)
    setattr(module, attribute, pack(weight, format) if isinstance(format, str) else format(weight))


@pytest.mark.parametrize(
    ("family", "format", "method"),
    [
        ("mixtral", "int4", "compressed-tensors"),
        ("gpt_oss", "nvfp4", None),
        pytest.param("gpt_oss", "mxfp4", "mxfp4", marks=exhaustive),
        pytest.param("granitemoe", "mxfp4", "compressed-tensors", marks=exhaustive),
        pytest.param("llama4_text", "mxfp8", "compressed-tensors", marks=exhaustive),
        pytest.param("llama4_text", "fp8_block", None, marks=exhaustive),
    ],
)
def test_a_model_that_was_quantized_as_it_loaded(tiny, tmp_path, caplog, family, format, method):
    tiny(family, hidden_size=160, intermediate_size=32).bfloat16().save_pretrained(tmp_path)
    assert_comes_back(anymoe.load(tmp_path, quantize=format), tmp_path, method)
    assert ("only anymoe.load opens" in caplog.text) == (method is None)
    if method is None:
        with pytest.raises(ValueError, match="quant_method"):
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@exhaustive
@pytest.mark.parametrize("sample", sorted(path.name for path in SAMPLES.iterdir() if path.is_dir()))
def test_the_makers_samples_are_written_back(tmp_path, caplog, sample):
    model = anymoe.load(folder := shutil.copytree(SAMPLES / sample, tmp_path / "model"))
    assert_comes_back(model, folder, "compressed-tensors", max_shard_size="100KB")
    assert_compressed_tensors_agrees(folder)
    assert not (folder / "hf_quant_config.json").exists()
    assert_comes_back(model, tmp_path / "own", None, save_original_format=False)
    assert tensors_of(tmp_path / "own").keys() == model.state_dict().keys()
    assert "only anymoe.load" not in caplog.text


@exhaustive
def test_any_mix(tiny, tmp_path):
    model = anymoe.patch(tiny("qwen3_moe", hidden_size=128, moe_intermediate_size=64, num_hidden_layers=4))
    layers = model.model.layers
    for layer, format in zip(layers, ("mxfp8", lambda weight: with_zeros(weight, 64), "mxfp4"), strict=False):
        for attribute in ("gate_up_proj", "down_proj"):
            put(layer.mlp.experts, attribute, format)
    layers[3].self_attn.o_proj = PackedLinear(pack(layers[3].self_attn.o_proj.weight[None], "int4"))
    model.lm_head = PackedLinear(with_zeros(model.lm_head.weight[None], 128))
    assert_comes_back(model, tmp_path, "compressed-tensors")
    assert_compressed_tensors_agrees(tmp_path)

    put(layers[3].mlp.experts, "down_proj", "mxfp4")
    assert_comes_back(model, tmp_path, None)
    put(layers[3].mlp.experts, "gate_up_proj", "mxfp8")
    assert_comes_back(model, tmp_path, None)
    layers[3].mlp.experts.down_proj = pack(torch.randn(4, 128, 64), "mxfp8")
    assert_comes_back(model, tmp_path, "compressed-tensors")
    model.lm_head = PackedLinear(with_zeros(torch.empty(1, 64, 128), 32, most=16))  # as GPTQ's may be
    assert_comes_back(model, tmp_path, None)


def test_global_scales_that_are_no_fp32_numbers_reciprocal(tmp_path):
    model, factors = anymoe.load(SAMPLES / "nvfp4-modelopt"), torch.linspace(1e-5, 2e-5, 1000)
    model.model.layers[0].mlp.experts.down_proj.global_scales[1] = factors[1 / (1 / factors) != factors][0]
    assert_comes_back(model, tmp_path, "compressed-tensors")


@exhaustive
def test_trained_weights_adapters_and_the_inner_model(tmp_path):
    model = anymoe.load(SAMPLES / "fp8-block")
    model.model.save_pretrained(tmp_path / "inner")
    assert_close(anymoe.load(tmp_path / "inner").state_dict(), model.model.state_dict(), rtol=0, atol=0)
    state = model.state_dict() | {"model.norm.weight": 2 * model.model.norm.weight}
    model.save_pretrained(tmp_path / "given", True, state)
    assert_close(anymoe.load(tmp_path / "given").state_dict(), state, rtol=0, atol=0)
    anymoe.nn.add_adapters(model, 2)
    torch.nn.init.normal_(model.model.layers[0].mlp.experts.adapter.down_b)
    assert_comes_back(model, tmp_path / "adapted", None)


@exhaustive
@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
def test_offloaded_weights_are_saved_too(tmp_path):
    held = dict.fromkeys(["model.layers", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places = {"device_map": held | {"model.embed_tokens": "disk"}, "offload_folder": tmp_path / "offloaded"}
    anymoe.load(SAMPLES / "fp8-block", **places).save_pretrained(tmp_path / "out")
    assert logits(anymoe.load(tmp_path / "out")).equal(logits(anymoe.load(SAMPLES / "fp8-block")))


def test_a_save_that_fails_keeps_the_old_model(tmp_path):
    model, before = anymoe.load(folder := shutil.copytree(SAMPLES / "fp8-block", tmp_path / "model")), contents(folder)
    with mock.patch.object(shards, "save_file", side_effect=OSError("No space left on device")):  # noqa: SIM117
        with pytest.raises(OSError, match="keeps what it held: OSError: No space left"):
            model.save_pretrained(folder)
    assert contents(folder) == before


@exhaustive
def test_damage_to_our_layout_is_refused(tiny, tmp_path):
    tiny("mixtral", **WIDE).save_pretrained(tmp_path)
    anymoe.load(tmp_path, quantize="nvfp4").save_pretrained(tmp_path)
    whole, stack = tensors_of(tmp_path), "model.layers.0.mlp.experts.down_proj"
    for changes, message in (
        ({f"{stack}.scales": None}, "lacks .*down_proj.scales"),
        ({f"{stack}.global_scales": None}, r"wrong shape: .*scales is \[4, 64, 2\]"),
        ({f"{stack}.codes": whole[f"{stack}.codes"][:3]}, r"wrong shape: .*codes is \[3, 64, 16\]"),
        ({f"{stack}.zeros": whole[f"{stack}.scales"]}, "nvfp4 weights have no place"),
        ({f"{stack}.global_scales": torch.full((4, 64), torch.nan)}, "holds NaN"),
    ):
        write(tmp_path, whole)
        edit_weights(tmp_path, changes)
        with pytest.raises(ValueError, match=message):
            anymoe.load(tmp_path)


def save_sharded(device, folder, out, split, format, dp=None):
    mesh = everyone(torch.device(device)) if dp is None else grid(dp)["ep"]
    model = anymoe.load(folder, quantize=format, mesh=mesh, split=split)
    if dp is not None:
        fully_shard(model, mesh=grid(dp))
    with mock.patch.object(shards, "save_file", side_effect=OSError("No space left on device")):  # noqa: SIM117
        with pytest.raises(OSError, match="keeps what it held"):
            model.save_pretrained(out, max_shard_size=1)
    assert not out.exists()
    dist.barrier()
    model.save_pretrained(out)
    anymoe.load(out, mesh=mesh, split=split)  # no rank returns before the files are there


@exhaustive
@pytest.mark.parametrize(
    ("family", "format", "split", "dp"),
    [
        ("gpt_oss", "mxfp4", "intermediate", None),
        ("mixtral", "nvfp4", "intermediate", None),
        ("granitemoe", "int4", "intermediate", None),
        ("gpt_oss", "fp8_block", "experts", None),
        ("mixtral", "mxfp8", "experts", 2),
        ("llama4_text", None, "intermediate", None),
    ],
)
def test_ranks_write_what_one_process_would(tiny, tmp_path, family, format, split, dp):
    model = anymoe.patch(tiny(family, hidden_size=64, intermediate_size=96, num_hidden_layers=2))  # uneven shares
    if format is None:  # one stack alone is packed, and nothing of the second layer
        put(model.model.layers[0].feed_forward.experts, "down_proj", lambda weight: with_zeros(weight, 32))
    model.save_pretrained(folder := tmp_path / "model")
    anymoe.load(folder, quantize=format).save_pretrained(tmp_path / "alone")
    kind = "cuda" if torch.cuda.is_available() and dp is None else "cpu"
    ranks.run(2 * (dp or 1), save_sharded, kind, folder, tmp_path / "together", split, format, dp)
    assert_close(tensors_of(tmp_path / "together"), tensors_of(tmp_path / "alone"), rtol=0, atol=0)
    assert config_of(tmp_path / "together") == config_of(tmp_path / "alone")
