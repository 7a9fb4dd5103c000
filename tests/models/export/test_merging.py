"""`anymoe export --adapters`, against the model that runs them unmerged."""

import re
from unittest import mock

import pytest
import torch
from models.export.exports import WIDE, config_of, decoded, distance, export, logits
from models.makers import stock
from torch.testing import assert_close

import anymoe
from anymoe.models.checkpoint.assemble import Assembly
from anymoe.nn import add_adapters, save_adapters

exhaustive = pytest.mark.exhaustive  # importing PEFT takes seconds
EXPERTS = {"target_parameters": ["gate_up_proj", "down_proj"]}


@torch.no_grad()
def train(model, size=0.1):
    for weight in model.parameters():
        if weight.requires_grad:
            weight += size * torch.randn_like(weight)
    return model.eval()


def tune(base, folder, **options):
    import peft

    model = train(peft.get_peft_model(anymoe.load(base), peft.LoraConfig(r=2, lora_alpha=3, **options)))
    model.save_pretrained(folder)
    return model


def assert_merged(out, model, base):
    assert distance(logits(stock(out)), logits(model)) < 1e-5
    assert distance(logits(anymoe.load(base)), logits(model)) > 1e-2


@pytest.mark.parametrize("family", ["mixtral", pytest.param("gpt_oss", marks=exhaustive)])
def test_our_adapters_from_a_file_or_among_the_weights(tiny, tmp_path, family):
    (model := tiny(family)).save_pretrained(base := tmp_path / "base")
    add_adapters(anymoe.patch(model), 2, alpha=3)
    save_adapters(train(model), tmp_path / "file")
    assert "experts: 100% survives in float32" in export(base, tmp_path / "out", "--adapters", tmp_path / "file")
    assert_merged(tmp_path / "out", model, base)
    model.save_pretrained(tmp_path / "both")
    export(tmp_path / "both", tmp_path / "again")
    assert_merged(tmp_path / "again", model, base)


@exhaustive
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"q_proj": 4}}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["down_proj", "gate.weight"]}),
        ("gpt_oss", {"target_modules": ["q_proj"], "bias": "all"} | EXPERTS),
        ("llama4_text", {"target_modules": ["k_proj"]} | EXPERTS),
        ("gpt_oss", {"target_modules": ["v_proj"], "lora_bias": True, "modules_to_save": ["experts"]}),
        ("granitemoe", {"target_modules": ["o_proj"], "use_dora": True, "modules_to_save": ["norm", "lm_head"]}),
        ("granitemoe", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("granitemoe", {"target_modules": ["q_proj"], "trainable_token_indices": [3, 5]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pefts_adapters(tiny, tmp_path, family, options):
    tiny(family, tie_word_embeddings=family == "granitemoe").save_pretrained(base := tmp_path / "base")
    model = tune(base, tmp_path / "lora", **options)
    export(base, tmp_path / "out", "--adapters", tmp_path / "lora")
    assert_merged(tmp_path / "out", model, base)
    assert config_of(tmp_path / "out")["tie_word_embeddings"] == ("trainable_token_indices" in options)


@exhaustive
def test_pefts_folder_as_the_model_over_packed_weights(tiny, tmp_path):
    tiny("mixtral", **WIDE).save_pretrained(tmp_path / "plain")
    anymoe.load(tmp_path / "plain", quantize="nvfp4").save_pretrained(base := tmp_path / "base")
    model = tune(base, lora := tmp_path / "lora", target_modules=["q_proj"], **EXPERTS)
    for folder in (base, lora):
        (folder / "tokenizer_config.json").write_text(f'{{"from": "{folder.name}"}}')
    export(lora, tmp_path / "out")
    assert_merged(tmp_path / "out", model, base)
    assert "lora" in (tmp_path / "out/tokenizer_config.json").read_text()
    assert "must be left out" in export(lora, tmp_path / "twice", "--adapters", lora, status=1)
    assert "holds adapter_config.json" in export(lora, lora, "--overwrite", status=1)


@exhaustive
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_stacks_that_cannot_be_read_by_parts(tiny, tmp_path, monkeypatch, family):
    """As those of DiffusionGemma, which are tied, and of Inkling 2 Loop."""
    tiny(family, **WIDE).save_pretrained(base := tmp_path / "base")
    model = tune(base, tmp_path / "lora", target_modules=["q_proj"], **EXPERTS)
    monkeypatch.setattr(Assembly, "add", mock.Mock(side_effect=ValueError("has a layout of its own")))
    export(base, tmp_path / "out", "--adapters", tmp_path / "lora")
    assert_merged(tmp_path / "out", model, base)
    assert "a layout of its own" in export(base, tmp_path / "packed", "--quantize", "mxfp4", status=1)


@exhaustive
def test_adapters_that_cannot_be_merged_or_do_not_fit(tiny, tmp_path):
    tiny("mixtral").save_pretrained(base := tmp_path / "base")
    tiny("mixtral", **WIDE).save_pretrained(tmp_path / "other")
    for source, options, message in (
        (base, {"init_lora_weights": "pissa"}, "also changed the model's weights"),
        (base, {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens is set"),
        (tmp_path / "other", {}, "does not fit"),
    ):
        tune(source, tmp_path / "lora", target_modules=["q_proj"], **options)
        assert message in export(base, tmp_path / "out", "--adapters", tmp_path / "lora", status=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("size", "least", "most"), [(0.002, 0, 0.2), pytest.param(0.5, 0.9, 1.1, marks=exhaustive)])
def test_the_share_that_survives_is_what_the_files_show(tiny, tmp_path, size, least, most):
    tiny("mixtral", **WIDE).save_pretrained(tmp_path / "plain")
    export(tmp_path / "plain", base := tmp_path / "base", "--quantize", "mxfp4")
    add_adapters(model := anymoe.load(base), 2)
    save_adapters(train(model, size), tmp_path / "file")
    export(base, tmp_path / "exact", "--adapters", tmp_path / "file")
    output = export(base, tmp_path / "out", "--adapters", tmp_path / "file", "--quantize", "mxfp4")

    old, exact, new = (
        torch.cat([value.flatten() for key, value in decoded(tmp_path / name).items() if "experts" in key])
        for name in ("base", "exact", "out")
    )
    share = (new - old) @ (exact - old) / (exact - old).square().sum()
    said = re.search(r"experts: (\d+)% survives in mxfp4, beside errors (\S+) times", output)
    assert_close(float(said[1]) / 100, share.item(), rtol=0, atol=0.006)
    assert_close(float(said[2]), distance(new - old, exact - old), rtol=0.05, atol=0)
    assert least <= share < most
