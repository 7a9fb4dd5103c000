"""`load(..., mesh=)` on two real ranks, and every layout of weights there and under PEFT."""

from unittest import mock

import pytest
import torch
import transformers
from models.makers import SAMPLES, compress, quantize, stock
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import anymoe
import ranks
from anymoe.models.checkpoint.weight import Weight

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = torch.arange(3, 19).view(2, 8)
ranks.preload("anymoe.models", "anymoe.parallel")


def both(kind):
    """Over gloo, since NCCL refuses two ranks on one GPU."""
    return DeviceMesh.from_group(torch.distributed.group.WORLD, kind)


def holdings(model):
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    local = {name: tensor.to_local() if isinstance(tensor, DTensor) else tensor for name, tensor in tensors.items()}
    return local, {name: (getattr(t, "placements", None), t.shape, t.requires_grad) for name, t in tensors.items()}


def compare(kind, folder, split, quantize):
    """The experts that this rank has read."""
    mesh, options = both(kind), {"dtype": torch.float32, "quantize": quantize}
    with mock.patch.object(Weight, "read", autospec=True, side_effect=Weight.read) as read:
        model = anymoe.load(folder, mesh=mesh, split=split, replicated=True, **options)
    whole, tokens = anymoe.load(folder, device_map=model.device, **options), TOKENS.to(model.device)
    assert_close(model(tokens).logits, whole(tokens).logits, rtol=1e-4, atol=2e-5)

    got, expected = holdings(model), holdings(anymoe.parallel.shard_experts(whole, mesh, split=split, replicated=True))
    assert_close(got[0], expected[0], rtol=0, atol=0)
    assert got[1] == expected[1]
    assert getattr(model, "is_quantized", False) == getattr(whole, "is_quantized", False)
    matrices = [call.args for call in read.call_args_list if "self_attn" not in call.args[0].name]
    return {int(weight.name.split(".")[-3]) if index is None else index for weight, index in matrices}


@pytest.mark.parametrize("split", ["experts", "intermediate"])
@pytest.mark.parametrize(
    ("source", "format"),
    [
        ("mixtral", None),
        ("gpt_oss", None),
        ("llama4_text", "nvfp4"),
        pytest.param("mixtral", "int4", marks=pytest.mark.exhaustive),
        ("nvfp4-modelopt", None),
        ("gpt-oss MXFP4", None),
    ],
)
def test_each_rank_reads_what_shard_experts_would_leave_it(tiny, tmp_path, source, format, split):
    if source == "gpt-oss MXFP4":
        model = tiny("gpt_oss", intermediate_size=64)
        folder = quantize(model, tmp_path, "mxfp4", r"experts\.\w+_proj$", flipped=True)[0]
    elif not (folder := SAMPLES / source).exists():
        tiny(source, intermediate_size=64).save_pretrained(folder := tmp_path)
    read = ranks.run(2, compare, "cuda" if torch.cuda.is_available() else "cpu", folder, split, format)
    assert read == ([{0, 1}, {2, 3}] if split == "experts" else [{0, 1, 2, 3}] * 2)


MAKERS = ["modelopt", "compressed", "fp8", "awq", "gptq", "gptq-symmetric", "gptq-row", "gptq-ragged", "quark", "mxfp8"]
MAKERS += ["modelopt-row", "modelopt-tensor", "deepseek-fp4", "W4A16", "W4A16_ASYM", "MXFP4", "MXFP8", "FP8_DYNAMIC"]


def sometimes(names, always):
    return [name if name == always else pytest.param(name, marks=pytest.mark.exhaustive) for name in names]


def write_as(maker, tiny, folder):
    """Two checkpoints of a model that has two of the widest groups to cut."""
    model, pattern = tiny("mixtral", hidden_size=128, intermediate_size=256), "experts|self_attn"
    return compress(model, folder, {pattern: maker}) if maker.isupper() else quantize(model, folder, maker, pattern)


@pytest.mark.parametrize("split", ["experts", "intermediate"])
@pytest.mark.parametrize("maker", sometimes(MAKERS, "awq"))
def test_every_layout_is_sharded(tiny, tmp_path, maker, split):
    folder = write_as(maker, tiny, tmp_path)[0]
    read = ranks.run(2, compare, "cuda" if torch.cuda.is_available() else "cpu", folder, split, None)
    assert read == ([{0, 1}, {2, 3}] if split == "experts" else [{0, 1, 2, 3}] * 2)


@pytest.mark.parametrize("maker", sometimes(MAKERS, "awq"))
def test_every_layout_trains_under_peft(tiny, tmp_path, maker):
    peft = pytest.importorskip("peft")
    packed, plain = write_as(maker, tiny, tmp_path)
    targets = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "target_modules": ["o_proj"]}
    results = []
    for base in (anymoe.load(packed, dtype=torch.float32), stock(plain)):
        torch.manual_seed(1)
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, **targets))
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        results.append({name: value.grad for name, value in model.named_parameters() if value.requires_grad})
        results[-1]["merged"] = model.merge_and_unload()(TOKENS).logits
    assert len(results[0]) == 7
    for name, exact in results[1].items():
        assert (results[0][name] - exact).norm() < 1e-3 * exact.norm(), name


def refuse():
    mesh, folder = both("cpu"), SAMPLES / "fp8-block"
    with pytest.raises(ValueError, match="device_map is 'auto', but with a mesh"):
        anymoe.load(folder, mesh=mesh, device_map="auto")
    with pytest.raises(ValueError, match="split is 'rows'"):
        anymoe.load(folder, mesh=mesh, split="rows", device_map="cpu")
    with pytest.raises(TypeError, match="must be a DeviceMesh"):
        anymoe.load(folder, mesh=2)


def test_bad_arguments_are_refused_on_every_rank():
    ranks.run(2, refuse)


@torch.no_grad()
def granite(tokens, sharded):
    """The logits, and the bytes of experts held."""
    options = {"mesh": both("cpu"), "replicated": True} if sharded else {}
    model = anymoe.load(GRANITE, **options)
    return model(tokens).logits.float(), sum(t.nbytes for name, t in holdings(model)[0].items() if "experts" in name)


@pytest.mark.hub
def test_granite_on_two_ranks_matches_one():
    tokens = transformers.AutoTokenizer.from_pretrained(GRANITE)("The capital of France is", return_tensors="pt")
    expected, size = granite(tokens.input_ids, False)
    for logits, held in ranks.run(2, granite, tokens.input_ids, True, timeout=300, fresh=True):
        errors = (logits - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.max() < 0.1  # in bf16, through 24 layers whose sums are rounded in another order
        assert logits[0, -1].argmax() == expected[0, -1].argmax()
        assert held == size // 2
