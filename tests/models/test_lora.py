"""PEFT on anymoe against stock PEFT on the same weights, decoded."""

import copy
import subprocess
import sys
from types import MethodType

import pytest
import torch
from models.makers import SAMPLES, decode_sample, quantize, stock
from models.test_interface import CLASSES, Config
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import anymoe
from anymoe.formats import Packed
from anymoe.models.generate.source import Source
from anymoe.models.interface import projections
from anymoe.nn import add_adapters, load_adapters, save_adapters

peft = pytest.importorskip("peft")
slow = pytest.mark.exhaustive

TOKENS = torch.arange(3, 19).view(2, 8)
STACKS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
BOTH = STACKS | {"target_modules": ["o_proj"]}
SEVEN = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]}
FAMILIES = ["gpt_oss", "llama4_text"]
FAMILIES += [pytest.param(f, marks=slow) for f in ("qwen3_moe", "deepseek_v2", "deepseek_v3", "mixtral", "granitemoe")]


def config(**options):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "init_lora_weights": False} | options)


def adapt(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**options))


def logits(model):
    torch.manual_seed(2)
    return model(input_ids=TOKENS.to(model.device)).logits


def close(got, expected):
    assert_close(got, expected, rtol=1e-3, atol=1e-4)


def assert_same(ours, theirs):
    results = []
    for model in (ours, theirs):
        model.zero_grad()
        (out := logits(model)).square().mean().backward()
        results.append({"logits": out} | {n: p.grad for n, p in model.named_parameters() if p.requires_grad})
    assert any("experts" in name and grad.any() for name, grad in results[0].items())
    close(*results)


@pytest.fixture
def pair(tiny, tmp_path):
    """A model whose experts and linear layers are packed, and the same decoded on transformers' code."""

    def build(family="qwen3_moe"):
        model = tiny(family, hidden_size=64, intermediate_size=32)
        pattern = r"experts.*(proj|weight)$|_linear|self_attn.*proj|shared_expert"
        maker = "mxfp4" if family == "gpt_oss" else "modelopt"
        pattern = r"experts.*proj$" if family == "gpt_oss" else pattern
        flipped, apart = family in ("gpt_oss", "llama4_text"), family in ("granitemoe", "llama4_text")
        quantize(model, tmp_path, maker, pattern, flipped=flipped, apart=apart)
        return anymoe.load(tmp_path / "packed", dtype=torch.float32), stock(tmp_path / "plain")

    return build


@pytest.mark.parametrize("first", ["patch", pytest.param("peft", id="peft first")])
@pytest.mark.parametrize("family", FAMILIES)
def test_patched_in_either_order(tiny, family, first, monkeypatch):
    model = tiny(family)
    ours, theirs = copy.deepcopy(model), adapt(model, **BOTH)
    ours = adapt(anymoe.patch(ours), **BOTH) if first == "patch" else anymoe.patch(adapt(ours, **BOTH))
    assert_same(ours, theirs)
    monkeypatch.delattr(torch.nn.utils.parametrize, "register_parametrization")  # PEFT's own path
    logits(ours)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_trains_exchanges_files_and_merges(pair, family, tmp_path):
    packed, plain = pair(family)
    ours, theirs = adapt(copy.deepcopy(packed), **BOTH), adapt(copy.deepcopy(plain), **BOTH)
    assert_same(ours, theirs)
    ours.save_pretrained(tmp_path / "ours")
    theirs.save_pretrained(tmp_path / "theirs")
    expected = logits(theirs)
    close(logits(peft.PeftModel.from_pretrained(plain, tmp_path / "ours")), expected)
    close(logits(peft.PeftModel.from_pretrained(packed, tmp_path / "theirs")), expected)
    close(logits(ours.merge_and_unload()), expected)


@slow
@pytest.mark.kernels
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_packed_trains_on_the_kernels(pair, family, device):
    assert_same(*(adapt(model, **BOTH).to(device) for model in pair(family)))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        pytest.param(SEVEN, marks=slow),
        pytest.param(BOTH | {"use_rslora": True, "rank_pattern": {"down_proj": 5}}, marks=slow),
        pytest.param({"target_parameters": ["down_proj"]}, marks=slow),
    ],
)
@pytest.mark.parametrize("family", ["deepseek_v3", pytest.param("qwen3_moe", marks=slow)])
def test_ways_to_name_targets(pair, family, options):
    options = {"target_modules": []} | options
    assert_same(*(adapt(model, **options) for model in pair(family)))


@slow
@pytest.mark.parametrize("options", [{"lora_dropout": 0.5}, {"use_dora": True}])
def test_dropout_and_dora_as_in_peft(tmp_path, options):
    sample = SAMPLES / "fp8-block"
    models = anymoe.load(sample, dtype=torch.float32), stock(decode_sample(sample, tmp_path))
    for model in models["lora_dropout" in options :]:
        with pytest.raises(ValueError, match="does not work with"):
            adapt(model, **STACKS, **options)
    close(*(logits(adapt(model, target_modules=["q_proj"], **options).train()) for model in models))


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("llama4_text", marks=slow)])
def test_dropout_on_routed_experts(pair, family, tmp_path, monkeypatch):
    rates = []

    def spy(*args, **kwargs):
        rates.append(kwargs["adapter_dropout"])
        return anymoe.experts(*args, **kwargs)

    monkeypatch.setattr(anymoe.nn.stacks, "experts", spy)
    packed, plain = pair(family)
    model = adapt(packed, target_modules=[], lora_dropout=0.25, **STACKS).eval()
    expected = logits(model)
    assert not torch.allclose(logits(model.train()), expected, atol=1e-3)
    assert rates == [0, 0.25]
    model.save_pretrained(tmp_path / "lora")
    close(logits(peft.PeftModel.from_pretrained(plain, tmp_path / "lora")), expected)
    assert model.peft_config["default"].lora_dropout == 0.25

    model.add_adapter("other", config(target_modules=[], lora_dropout=0.5, **STACKS))
    model.set_adapter("other")
    logits(model)
    assert rates[2:] == [0.5]
    model.base_model.set_adapter(["default", "other"])
    with pytest.raises(ValueError, match=r"lora_dropout is 0\.25 and 0\.5"):
        logits(model)


@slow
def test_dropout_with_all_linear_is_repeated_in_a_checkpoint_and_never_left_out(tiny):
    model = adapt(anymoe.patch(tiny("qwen3_moe")), target_modules="all-linear", lora_dropout=0.25).train()
    (recomputed := copy.deepcopy(model)).gradient_checkpointing_enable()
    assert_same(recomputed, model)
    model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="has lora_dropout"):
        logits(model)


def test_several_adapters_and_none(pair):
    models = pair()
    base = logits(models[1])
    ours, theirs = (adapt(model, **BOTH) for model in models)
    for model in (ours, theirs):
        torch.manual_seed(3)
        model.add_adapter("other", config(r=3, **BOTH))
    for active in (["other"], ["default", "other"]):
        for model in (ours, theirs):
            model.base_model.set_adapter(active)
        assert_same(ours, theirs)
    ours.merge_adapter()
    close(logits(ours), logits(theirs))
    with ours.disable_adapter():
        close(logits(ours), base)


def test_nothing_as_large_as_a_stack_is_formed(tiny):
    model, shapes = adapt(anymoe.patch(tiny("qwen3_moe", moe_intermediate_size=24)), **STACKS), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and not function.is_view:
                shapes.add(tuple(sorted(out.shape)))
            return out

    with Watch():
        logits(model).sum().backward()
    assert shapes
    assert not shapes & {(4, 32, 48), (4, 24, 32)}


@slow
def test_compiles_whole(pair):
    model = adapt(pair()[0], **STACKS)
    block, x = model.get_base_model().model.layers[0].mlp, torch.randn(1, 5, 64)
    close(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))


@slow
def test_a_merged_model_is_saved_in_16_bits(tiny, tmp_path):
    tiny("qwen3_moe").bfloat16().save_pretrained(tmp_path / "base")
    model = adapt(anymoe.load(tmp_path / "base", quantize="nvfp4"), **BOTH)
    merged = model.merge_and_unload()
    assert {weight.dtype for weight in merged.state_dict().values()} == {torch.bfloat16}
    merged.save_pretrained(tmp_path / "merged")
    assert_close(stock(tmp_path / "merged", torch.bfloat16).state_dict(), merged.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [{"init_lora_weights": "pissa"}, {"modules_to_save": ["experts"]}, {"layer_replication": [(0, 1), (0, 1)]}],
)
def test_what_would_write_to_packed_weights_is_refused(options):
    model = anymoe.load(SAMPLES / "fp8-block")
    with pytest.raises(ValueError, match=next(iter(options))):
        adapt(model, target_modules=["q_proj"], **options)
    assert isinstance(model.model.layers[0].mlp.experts.down_proj, Packed)


def test_peft_does_not_pass_over_packed_experts_of_our_own():
    model = anymoe.nn.MoE(16, 16, 2, 1, shared_intermediate=16)
    stack = model.experts.down_proj.detach()
    del model.experts.down_proj
    model.experts.down_proj = anymoe.formats.pack(stack, "nvfp4")
    with pytest.raises(ValueError, match=r"experts\.\w+, which needs anymoe\.nn\.add_adapters"):
        adapt(model, target_modules=["gate_up_proj"], **STACKS)


@slow
@pytest.mark.parametrize(("family", "name"), [entry[:2] for entry in CLASSES])
def test_every_kind_of_experts(family, name, monkeypatch):
    kind = getattr(pytest.importorskip(f"transformers.models.{family}.modeling_{family}"), name)
    if not hasattr(kind, "_apply_gate"):
        pytest.skip("outside the interface in this release")
    model = torch.nn.ModuleDict({"experts": kind(Config())})
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    targets = {"target_modules": [], "target_parameters": list(projections(model.experts))}
    ours, theirs = adapt(anymoe.patch(copy.deepcopy(model)), **targets), adapt(model, **targets)
    inputs, results = (torch.randn(6, 32), torch.randint(4, (6, 2)), torch.rand(6, 2)), []
    for each in (theirs, ours):
        y = each.get_base_model().experts(*inputs)
        results.append([y, torch.autograd.grad(y.square().mean(), [w for w in each.parameters() if w.requires_grad])])
        monkeypatch.delattr(torch.nn.utils.parametrize, "register_parametrization", raising=False)
    close(*results)


@slow
def test_an_adapter_with_factors_for_each_expert_opens(pair, tmp_path):
    """As PEFT wrote them while each expert was a module."""
    shapes = {"gate_proj": (16, 64), "up_proj": (16, 64), "down_proj": (64, 16)}
    config(target_modules=list(shapes), base_model_name_or_path=str(tmp_path / "packed")).save_pretrained(
        tmp_path / "a"
    )
    tensors = {
        f"base_model.model.model.layers.0.mlp.experts.{expert}.{name}.lora_{factor}.weight": torch.randn(shape) / 9
        for expert in range(4)
        for name, (outputs, inputs) in shapes.items()
        for factor, shape in (("A", (2, inputs)), ("B", (outputs, 2)))
    }
    save_file(tensors, tmp_path / "a" / "adapter_model.safetensors")
    packed, plain = pair()
    expected = logits(peft.PeftModel.from_pretrained(plain, tmp_path / "a"))
    assert not torch.allclose(logits(packed), expected, atol=1e-2)
    close(logits(anymoe.load(tmp_path / "a", dtype=torch.float32)), expected)


def test_the_two_kinds_of_adapter_do_not_train_together(tiny, tmp_path):
    first, second = (anymoe.patch(tiny("qwen3_moe")) for _ in range(2))
    add_adapters(first, 2)
    save_adapters(first, tmp_path / "file")
    second = adapt(second, target_modules=["q_proj"])
    for mix in (
        lambda: adapt(first, target_modules=["q_proj"]),
        lambda: add_adapters(second, 2),
        lambda: add_adapters(second, 2, freeze=False),
        lambda: load_adapters(second.get_base_model(), tmp_path / "file"),
    ):
        with pytest.raises(ValueError, match="target_parameters"):
            mix()


def test_a_replaced_forward_drops_no_adapter(tiny):
    def like_liger(model):
        experts = next(module for module in model.modules() if type(module).__name__.endswith("Experts"))
        experts.forward = MethodType(type(experts).forward.__wrapped__, experts)
        return model

    model = tiny("qwen3_moe")
    own, ours = (like_liger(anymoe.patch(copy.deepcopy(model))) for _ in range(2))
    assert_same(adapt(ours, **STACKS), adapt(model, **STACKS))
    add_adapters(own, 2)
    with pytest.raises(ValueError, match="use_liger_kernel"):
        logits(own)


@pytest.mark.parametrize("family", ["mixtral", *(pytest.param(f, marks=slow) for f in ("qwen3_moe", "granitemoe"))])
def test_adapters_saved_among_the_weights_open(tiny, family, tmp_path):
    add_adapters(model := anymoe.patch(tiny(family)), 2, alpha=5)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        torch.nn.init.normal_(weight, std=0.2)
    model.save_pretrained(tmp_path)
    close(logits(anymoe.load(tmp_path)), logits(model))
    packed = anymoe.load(tmp_path, quantize="fp8_block").state_dict()
    assert all(torch.equal(packed[key], value) for key, value in model.state_dict().items() if ".adapter." in key)


def test_a_peft_folder_opens_whole_or_not_at_all(pair, tmp_path):
    model, folder = adapt(pair()[0], **BOTH), tmp_path / "lora"
    model.save_pretrained(folder)
    close(logits(anymoe.load(folder, dtype=torch.float32)), logits(model))
    source = Source(str(tmp_path / "packed"), adapters=folder, device_map="cpu")
    close(logits(source.model(type("Tokenizer", (), {"eos_token_id": 2}))), logits(model))

    tensors = load_file(file := folder / "adapter_model.safetensors")
    key = min(tensors)
    for fault, spoilt in {
        "lacks": {name: value for name, value in tensors.items() if name != key},
        "no place": tensors | {key.replace("layers.0", "layers.7"): tensors[key].clone()},
        "NaN": tensors | {key: tensors[key] * torch.nan},
    }.items():
        save_file(spoilt, file.with_name("new"))
        file.with_name("new").replace(file)
        with pytest.raises(ValueError, match=fault):
            anymoe.load(folder)


@slow
def test_peft_is_followed_when_imported_later_and_not_imported_before():
    program = f"""
import sys, anymoe
model = anymoe.load({str(SAMPLES / "fp8-block")!r})
assert "peft" not in sys.modules
from transformers import Trainer
import peft
model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
assert any("experts.lora_A" in name for name, _ in model.named_parameters())
assert hasattr(Trainer.train, "__wrapped__")
"""
    subprocess.run([sys.executable, "-c", program], check=True)
