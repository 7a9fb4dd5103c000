import os
import re
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
from servers import byte_tokenizer
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from typer.testing import CliRunner

import anymoe
from anymoe.cli import app
from anymoe.models.generate import prompt
from anymoe.models.generate.source import Source
from anymoe.models.generate.text import Vocabulary

WORDS = ["<end>", "user", "assistant", "[bold]", *(f"w{i}" for i in range(60))]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }}{% endfor %}{{ ' assistant' if add_generation_prompt }}"


def generate(*arguments):
    return CliRunner().invoke(app, ["generate", *map(str, arguments)], catch_exceptions=False)


def save_model(folder, family="mixtral", **sizes):
    sizes |= {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3, "eos_token_id": None}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes), experts_implementation="eager")
    model.generation_config.do_sample = True  # the command is greedy all the same
    model.save_pretrained(folder)
    return model


def save_tokenizer(folder, template, **special):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, **special).save_pretrained(folder)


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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_prompt_and_answer(tmp_path, encoding):
    save_model(tmp_path, num_local_experts=4)
    save_tokenizer(tmp_path, TEMPLATE + "\n")

    def results():
        chat = [{"role": "user", "content": "w1"}]
        text = Source(str(tmp_path)).tokenizer().apply_chat_template(chat, tokenize=False)
        return text, generate(tmp_path, "w1", "--max-new-tokens", 6).stdout

    clean = results()
    for file in [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]:
        file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert results() == clean
    assert clean[0] == "user w1"
    assert clean[1].strip()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder, and the model in it."""
    folder = tmp_path_factory.mktemp("a model")
    torch.manual_seed(0)
    model = save_model(folder, num_local_experts=4, max_position_embeddings=24)
    save_tokenizer(folder, TEMPLATE)
    return folder, model.to("cuda" if torch.cuda.is_available() else "cpu")


def expected(model, seen="user w1 assistant", count=12, **options):
    ids = torch.tensor([[WORDS.index(word) for word in seen.split()]], device=model.device)
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return " ".join(WORDS[token] for token in tokens[0, ids.shape[1] :]) + "\n"


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--temperature 9", {"temperature": 9.0, "top_k": 0}),
        ("--top-k 3", {"top_k": 3}),
        ("--top-p 0.6", {"top_p": 0.6, "top_k": 0}),
        ("--min-p 0.3 --temperature 2", {"min_p": 0.3, "temperature": 2.0, "top_k": 0}),
        ("--repetition-penalty 9 --temperature 0 --top-k 5", {"repetition_penalty": 9.0, "do_sample": False}),
    ],
)
def test_samples_among_the_tokens_that_transformers_keeps(saved, flags, options):
    folder, model = saved
    result = generate(folder, "w1", "--max-new-tokens", 12, "--seed", 3, *flags.split())
    again, other = (generate(folder, "w1", "--max-new-tokens", 12, "--seed", seed, *flags.split()) for seed in (3, 4))
    assert result.stdout == again.stdout != expected(model, do_sample=False)
    assert (other.stdout == result.stdout) == ("do_sample" in options)
    words = ["user", "w1", "assistant", *result.stdout.split()]
    ids = torch.tensor([[*map(WORDS.index, words)]], device=model.device)
    for end in range(3, len(words)):
        step = model.generate(
            ids[:, :end], max_new_tokens=1, output_scores=True, return_dict_in_generate=True, **options
        )
        scores = step.scores[0][0]
        assert scores[ids[0, end]] >= (scores.max() if "do_sample" in options else -1e30)


def test_takes_a_system_turn_and_stops_at_the_end_of_the_context(saved):
    folder, model = saved
    result = generate(folder, "w1", "--system", "w7 ", "--device-map", "auto")
    assert result.stdout == expected(model, "<end> w7 user w1 assistant", 19, do_sample=False)
    assert "context of 24 tokens" in result.stderr


@pytest.mark.exhaustive
def test_a_peft_folder_changes_the_answer(saved, tmp_path):
    peft, (folder, plain) = pytest.importorskip("peft"), saved
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=64)
    model = peft.get_peft_model(anymoe.load(folder, device_map=plain.device), config)
    model.save_pretrained(tmp_path / "tuned")
    result = generate(folder, "w1", "--max-new-tokens", 12, "--adapters", tmp_path / "tuned")
    assert result.stdout == expected(model.get_base_model(), do_sample=False) != expected(plain, do_sample=False)


def test_adapters_change_the_answer(saved, tmp_path):
    folder, plain = saved
    model = anymoe.load(folder, device_map=plain.device)
    anymoe.nn.add_adapters(model, rank=2)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter)
    anymoe.nn.save_adapters(model, tmp_path / "tuned.safetensors")
    result = generate(folder, "w1", "--max-new-tokens", 12, "--adapters", tmp_path / "tuned.safetensors")
    assert result.stdout == expected(model, do_sample=False) != expected(plain, do_sample=False)
    assert "CUDA graphs" not in result.stderr


def test_a_prompt_that_spells_a_special_token_stays_text(saved, tmp_path):
    saved[1].save_pretrained(tmp_path)
    save_tokenizer(tmp_path, TEMPLATE, additional_special_tokens=["[bold]"])
    result = generate(tmp_path, "w1 [bold]", "--max-new-tokens", 6)
    as_text, as_token = (f"user w1 {words} assistant" for words in ("<end> <end>", "[bold]"))  # two unknown words
    assert result.stdout == expected(saved[1], as_text, 6, do_sample=False)
    assert result.stdout != expected(saved[1], as_token, 6, do_sample=False)


def test_gpt_oss_reasons_on_stderr_and_answers_on_stdout(capsys):
    tokenizer = byte_tokenizer(None, ["<|return|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>"])
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hello é<|return|>"
    prompt._print(iter(tokenizer.encode(text)), Vocabulary(tokenizer))
    assert capsys.readouterr() == ("Hello é\n", "Hm.\n")


def test_the_tokenizer_keeps_spaces_before_punctuation(tmp_path):
    save_tokenizer(tmp_path, None, clean_up_tokenization_spaces=True, additional_special_tokens=["?"])
    tokenizer = Source(str(tmp_path)).tokenizer()
    assert tokenizer.decode(tokenizer.encode("w1 ?")) == "w1 ?"


def test_a_package_that_the_model_needs_is_one_clear_error(saved, monkeypatch):
    monkeypatch.setattr("anymoe.models.generate.source.load", mock.Mock(side_effect=ImportError("it needs flash_attn")))
    result = generate(saved[0], "w1")
    assert (result.exit_code, result.stderr) == (1, "error: it needs flash_attn\n")


def test_a_second_interrupt_is_left_to_the_system(saved, monkeypatch):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        generate(saved[0], " ")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        monkeypatch.setattr(prompt, "answer", lambda *_, **__: signal.raise_signal(signal.SIGINT))
        assert generate(saved[0], "w1").exit_code == 130
        assert signal.getsignal(signal.SIGINT) == signal.SIG_DFL
    finally:
        signal.signal(signal.SIGINT, usual)


def test_torchrun_refuses_a_device_map(saved, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("RANK", "1")
    result = generate(saved[0], "w1", "--device-map", "auto")
    assert result.exit_code == 1
    assert result.stderr.startswith("error on rank 1: --device-map is given")


def test_stops_at_the_tokenizers_end_token_too(saved, tmp_path):
    saved[1].save_pretrained(tmp_path)
    words = expected(saved[1], do_sample=False).split()
    save_tokenizer(tmp_path, TEMPLATE, eos_token=words[3])
    assert generate(tmp_path, "w1").stdout.split() == words[: words.index(words[3])]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["w1 " * 22], "24 tokens, but must be under .* 24"),
        (["w1", "--device-map", "gpu"], "'gpu', but must be"),
        (["w1", "--adapters", __file__], "not a safetensors file"),
    ],
)
def test_what_the_model_cannot_do_fails_before_it_loads(saved, monkeypatch, arguments, message):
    monkeypatch.setattr("anymoe.models.generate.source.load", None)
    result = generate(saved[0], *arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.search(f"^error: .*{message}", result.stderr, re.MULTILINE)


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=pytest.mark.gpu)])
def test_torchrun_shards_packed_experts_and_prints_one_answer(saved, ranks):
    """On one GPU, two ranks share it over gloo without graphs, and one rank has NCCL inside its graphs."""
    arguments = [str(saved[0]), "w1", "--max-new-tokens", "12", "--quantize", "nvfp4", "--top-k", "9", "--seed", "3"]
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", f"--nproc-per-node={ranks}"]
    done = subprocess.run(
        [sys.executable, "-m", *torchrun, "-m", "anymoe", "generate", *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout == generate(*arguments).stdout != expected(saved[1], do_sample=False)
    assert done.stderr.count("tokens/s") == 1
    assert done.stderr.count("without CUDA graphs") == (0 < torch.cuda.device_count() < ranks), done.stderr


@pytest.mark.parametrize(
    ("prepare", "name", "message"),
    [
        (None, "{folder}/absent", "neither a folder nor a hub name"),
        (None, "not a name", "neither a folder nor a hub name"),
        (None, "{folder}", "no config.json"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "{folder}", "the folder as --adapters"),
        (
            lambda folder: (save_model(folder, "llama"), save_tokenizer(folder, None)),
            "{folder}",
            "LlamaForCausalLM has no experts",
        ),
        (save_model, "{folder}", "tokenizer"),
        (save_model, "{folder}/config.json", "is a file, but must be the checkpoint's folder"),
        (
            lambda folder: (save_model(folder), (folder / "tokenizer_config.json").write_text("{")),
            "{folder}",
            "tokenizer_config.json must be JSON",
        ),
        (
            lambda folder: (save_model(folder), (folder / "tokenizer.json").write_text("[" * 100_000)),
            "{folder}",
            "tokenizer.json must be JSON that nests",
        ),
        (
            lambda folder: (save_model(folder), (folder / "tokenizer.json").write_text("{}")),
            "{folder}",
            "cannot make a tokenizer from tokenizer.json",
        ),
    ],
)
def test_an_unusable_model_is_one_clear_error(tmp_path, prepare, name, message):
    if prepare:
        prepare(tmp_path)
    result = generate(name.format(folder=tmp_path), "w1")
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.search(f"^error: .*{message}", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "empty"),
        (["caf\udce9"], "UTF-8"),
        (["hi", "--max-new-tokens", 0], "Invalid value"),
        (["hi", "--temperature", "inf"], "finite"),
        (["hi", "--quantize", "int8"], "nvfp4"),
    ],
)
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
