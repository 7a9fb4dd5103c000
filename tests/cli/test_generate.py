import re

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from typer.testing import CliRunner

from anymoe.cli import app

WORDS = ["<end>", "user", "assistant", "[bold]", *(f"w{i}" for i in range(60))]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }}{% endfor %}{{ ' assistant' if add_generation_prompt }}"


def generate(*arguments):
    return CliRunner().invoke(app, ["generate", *map(str, arguments)], catch_exceptions=False)


def save_model(folder, family="mixtral", **sizes):
    sizes |= {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3, "eos_token_id": None}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes), experts_implementation="eager")
    model.generation_config.do_sample = True  # the command is greedy all the same
    model.save_pretrained(folder)
    return model


def save_tokenizer(folder, template):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)


@pytest.mark.parametrize(
    ("template", "seen", "count"), [(TEMPLATE, "user w1 w2 assistant", 6), (None, "w1 w2", 6), (None, "w1 w2", 1)]
)
def test_prints_the_greedy_answer_and_nothing_else(tmp_path, template, seen, count):
    model = save_model(tmp_path, num_local_experts=4)
    save_tokenizer(tmp_path, template)
    tokens = [WORDS.index(word) for word in seen.split()]
    for _ in range(count):
        tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())

    result = generate(tmp_path, "w1 w2", "--max-new-tokens", count)
    assert result.exit_code == 0
    assert result.stdout == " ".join(WORDS[token] for token in tokens[-count:]) + "\n"
    assert re.search(rf"{count} tokens? on .+ tokens/s\n$", result.stderr)


@pytest.mark.parametrize(
    ("prepare", "name", "message"),
    [
        (None, "{folder}/absent", "neither a folder nor a hub name"),
        (None, "not a name", "neither a folder nor a hub name"),
        (None, "{folder}", "no config.json"),
        (lambda folder: save_model(folder, "llama"), "{folder}", "LlamaForCausalLM has no experts"),
        (save_model, "{folder}", "tokenizer"),
    ],
)
def test_an_unusable_model_is_one_clear_error(tmp_path, prepare, name, message):
    if prepare:
        prepare(tmp_path)
    result = generate(name.format(folder=tmp_path), "w1")
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.search(f"^error: .*{message}", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(("arguments", "message"), [([" "], "empty"), (["hi", "--max-new-tokens", 0], "Invalid value")])
def test_bad_arguments_fail_before_anything_loads(tmp_path, arguments, message):
    result = generate(tmp_path, *arguments)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.hub
def test_granite_answers():
    question = "What is the capital of France? Answer in one word."
    result = generate("ibm-granite/granite-3.1-1b-a400m-instruct", question, "--max-new-tokens", 12)
    assert result.exit_code == 0
    assert "Paris" in result.stdout
    assert "<|" not in result.stdout
