"""Trainer and TRL's trainers, with their defaults, on models whose experts are whole."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close

import anymoe

pytestmark = pytest.mark.exhaustive  # importing the trainers takes seconds

WORDS = ["<pad>", "<start>", "<end>", *(f"w{i}" for i in range(61))]
ROWS = [{"input_ids": list(range(i, i + 6)), "labels": list(range(i, i + 6))} for i in range(3, 19)]


def make_tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def settings(folder, **more):
    return {"output_dir": folder, "use_cpu": True, "max_steps": 2, "save_steps": 1, "learning_rate": 1e-2} | more


def plain_trainer(model, folder, **more):
    arguments = transformers.TrainingArguments(**settings(folder, **more))
    return transformers.Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS)


def trained(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}


def assert_resumes(make, folder):
    whole = make(folder / "whole")
    before = trained(whole.model)
    whole.train()
    after = trained(whole.model)
    assert {not torch.equal(before[name], after[name]) for name in after if "experts" in name} == {True}
    resumed = make(folder / "resumed")
    resumed.train(resume_from_checkpoint=str(folder / "whole" / "checkpoint-1"))
    assert_close(trained(resumed.model), after, rtol=0, atol=0)
    return whole


@pytest.fixture
def base(tiny, tmp_path):
    tiny("qwen3_moe").save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize("kind", ["Trainer", "SFT", "DPO", "DPO of a PeftModel"])
def test_lora_on_packed_experts_trains_and_resumes(base, tmp_path, kind):
    peft, trl, datasets = map(pytest.importorskip, ("peft", "trl", "datasets"))

    def make(folder):
        torch.manual_seed(0)
        model, config = anymoe.load(base, quantize="nvfp4"), peft.LoraConfig(r=2, target_modules="all-linear")
        if kind in ("Trainer", "DPO of a PeftModel"):
            model, config = peft.get_peft_model(model, config), None
        if kind == "Trainer":
            return plain_trainer(model, folder)
        rows = [{"text": f"w{i} w{i + 1} w{i + 2}"} for i in range(16)]
        if kind != "SFT":
            rows = [{"prompt": f"w{i} w1", "chosen": " w2 w3", "rejected": " w4 w5"} for i in range(16)]
        return getattr(trl, f"{kind[:3]}Trainer")(
            model,
            args=getattr(trl, f"{kind[:3]}Config")(**settings(folder, logging_steps=1)),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=make_tokenizer(),
            peft_config=config,
        )

    trainer = assert_resumes(make, tmp_path)
    if kind.startswith("DPO"):  # the reference is the policy at step 0, and stays there
        first, second = trainer.state.log_history[:2]
        assert trainer.ref_model is None
        assert first["rewards/margins"] == 0 < second["rewards/margins"]
        assert not any(weight.any() for name, weight in trainer.model.named_parameters() if "lora_B.ref" in name)


@pytest.mark.parametrize("adapters", [False, True])
def test_unpacked_experts_resume(base, tmp_path, adapters):
    def make(folder):
        model = anymoe.load(base)
        if adapters:
            torch.manual_seed(0)
            anymoe.nn.add_adapters(model, 2)
        return plain_trainer(model, folder)

    assert_resumes(make, tmp_path)


def test_the_best_model_has_its_experts(base, tmp_path):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "greater_is_better": True}
    trainer = plain_trainer(anymoe.load(base), tmp_path, **best)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-1")
    assert_close(trainer.model.state_dict(), anymoe.load(tmp_path / "checkpoint-1").state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("format", "adapted"), [("nvfp4", True), ("fp8_block", False)])
def test_a_packed_model_trains_saves_and_resumes(base, tmp_path, format, adapted):
    def make(folder):
        torch.manual_seed(0)
        model = anymoe.load(base, quantize=format)  # these rows have one FP8 scale each, as a maker's may
        if adapted:
            anymoe.nn.add_adapters(model, 2)
        return plain_trainer(model, folder)

    (whole := make(tmp_path / "whole")).train()
    (resumed := make(tmp_path / "resumed")).train(resume_from_checkpoint=str(tmp_path / "whole/checkpoint-1"))
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert_close(anymoe.load(tmp_path / "whole/checkpoint-2").state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_a_reference_that_is_not_packed_is_refused(base, tmp_path):
    trainer = plain_trainer(anymoe.load(base, quantize="nvfp4"), tmp_path)
    trainer.ref_model = transformers.AutoModelForCausalLM.from_pretrained(base)  # as DPOTrainer opens it
    with pytest.raises(ValueError, match="reference model"):
        trainer.train()
