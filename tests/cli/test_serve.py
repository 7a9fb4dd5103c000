"""The server runs on a thread of this process, on a free loopback port."""

import contextlib
import json
import socket
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, MixtralConfig, PreTrainedTokenizerFast, Qwen3MoeConfig
from typer.testing import CliRunner

import anymoe
from anymoe.cli import app
from anymoe.models.generate.loop import Decoder
from anymoe.models.generate.source import Source

openai = pytest.importorskip("openai")
serving = pytest.importorskip("anymoe.models.server.app")
answers = pytest.importorskip("anymoe.models.server.templates")

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WORDS = ["<unknown>", "user", "assistant", "system", "tool", *(f"w{i}" for i in range(59))]
TEMPLATE = (
    "{% for m in messages %}{{ raise_exception('no w58, please') if m.content == 'w58' }}{{ m.role }} {{ m.content }} "
    "{% for call in m.tool_calls %}{{ call.function.arguments.word }} {% endfor %}{% endfor %}"
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{{ extra }} assistant"
)
CONTEXT = 100_000  # an answer that long would outlast the client's patience
HELLO = [{"role": "user", "content": "w1"}]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@contextlib.contextmanager
def served(source):
    server = serving.build(source)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        try:
            http = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60, http_client=http) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(30)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a@model ")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = MixtralConfig(**sizes, max_position_embeddings=CONTEXT, eos_token_id=None)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<unknown>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def client(folder):
    with served(Source(folder, quantize="nvfp4")) as client:
        yield client


@pytest.fixture(scope="module")
def expected(folder):
    """What transformers' own `generate` makes of the packed model."""
    model = anymoe.load(folder, quantize="nvfp4", device_map=DEVICE)

    def expected(seen="user w1 assistant", seed=0, **options):
        ids = torch.tensor([[WORDS.index(word) for word in seen.split()]], device=DEVICE)
        torch.manual_seed(seed)
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, **options)
        return " ".join(WORDS[token] for token in tokens[0, ids.shape[1] :])

    return expected


@pytest.fixture
def ask(client, folder):
    """The text and the reason for its end."""

    def ask(messages=HELLO, stream=False, **options):
        options = {"model": folder, "max_tokens": 8} | options
        reply = client.chat.completions.create(messages=messages, stream=stream, **options)
        if not stream:
            assert reply.model == folder
            return reply.choices[0].message.content, reply.choices[0].finish_reason
        choices = [choice for chunk in reply for choice in chunk.choices]
        return "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason

    return ask


def post(client, path, body, kind="application/json"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{client.base_url.port}{path}", body, {"Content-Type": kind})
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


@pytest.mark.parametrize("stream", [False, True])
def test_answers_as_the_packed_model_does_and_leaves_a_stop_string_out(ask, expected, stream):
    text = expected()
    assert ask(stream=stream) == ask(stream=stream, stop=["never", "w1 w1 w1 w1 w1"]) == (text, "length")
    stop = text[text.index(" ", 8) - 1 :][:4]  # from within one token to within the next
    assert ask(stream=stream, stop=stop, max_tokens=None) == (text[: text.index(stop)], "stop")


def test_a_stream_ends_with_done(client):
    body = b"\xef\xbb\xbf" + json.dumps({"messages": HELLO, "max_completion_tokens": 2, "stream": True}).encode()
    status, text = post(client, "/v1/chat/completions", body)
    assert (status, text[-14:]) == (200, "data: [DONE]\n\n")


def test_seeded_requests_at_once_each_get_their_own_sample(ask, expected):
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda seed: ask(stream=seed > 1, seed=seed, temperature=2, top_p=0.9)[0], range(4)))
    assert texts == [expected(seed=seed, do_sample=True, temperature=2.0, top_p=0.9, top_k=0) for seed in range(4)]
    assert len(set(texts)) == 4


def test_biases_and_penalties(ask):
    assert ask(logit_bias={"5": 100})[0].split() == ["w0"] * 8
    # Only two tokens have a chance. Each use costs one of them more, until the other is ahead.
    counts = [
        ask(logit_bias={"5": 100, "6": 90}, max_tokens=24, **penalty)[0].split().count("w1")
        for penalty in ({}, {"frequency_penalty": 2})
    ]
    assert counts[0] == 0 < counts[1] < 12


def test_roles_parts_tools_and_variables_reach_the_template(ask, expected):
    call = {"id": "1", "type": "function", "function": {"name": "w6", "arguments": '{"word": "w4"}'}}
    messages = [
        {"role": "developer", "content": "w2"},
        {"role": "user", "content": [{"type": "text", "text": "w3"}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "content": "w5", "tool_call_id": "1"},
    ]
    tools = [{"type": "function", "function": {"name": "w6"}}]
    text, _ = ask(messages, tools=tools, extra_body={"chat_template_kwargs": {"extra": "w7"}})
    assert text == expected("system w2 user w3 assistant w4 tool w5 w6 w7 assistant")


@pytest.mark.exhaustive
def test_a_template_that_is_not_its_familys_gives_the_answer_alone(folder, tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 1}
    config = Qwen3MoeConfig(**sizes, num_attention_heads=2, num_key_value_heads=2, num_experts=4, num_experts_per_tok=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, eos_token="w9")
    tokenizer.save_pretrained(tmp_path)

    def ask(bias, stream):
        options = {"model": str(tmp_path), "messages": HELLO, "max_tokens": 3, "frequency_penalty": 2}
        reply = client.chat.completions.create(**options, logit_bias=bias, stream=stream)
        if stream:
            return "".join(choice.delta.content or "" for chunk in reply for choice in chunk.choices).split()
        return reply.choices[0].message.content.split()

    with served(Source(str(tmp_path))) as client:
        for stream in (False, True):
            assert ask({"5": 100}, stream) == ["w0"] * 3
            assert ask({"5": 100, "14": 99}, stream) == ["w0"]  # and then the end, w9

    tokenizer.chat_template = "{{ messages[0].content }}<|im_start|>assistant\n "
    answers.match_template(tokenizer, config)
    assert tokenizer.response_template is None  # so the family's format holds


def test_serves_only_the_model_named(client, folder, ask, tmp_path):
    assert [model.id for model in client.models.list()] == [folder]
    with pytest.raises(openai.NotFoundError, match="has only"):
        ask(model=str(tmp_path))
    for path in ("/load_model", "/reset", "/v1/completions", "/v1/responses", "/v1/audio/transcriptions"):
        assert post(client, path, {"model": str(tmp_path)})[0] == 404


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"messages": [', 400, "Invalid JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
        (b"[]", 400, "the body"),
        (b" " * (serving.MAX_BYTES + 1), 413, "8 MiB"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user"}]}, 400, "content is missing"),
        ({"messages": [{"role": "king", "content": "w1"}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user", "content": "w58"}]}, 400, "no w58, please"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
            400,
            "should be 'text'",
        ),
        ({"messages": [{"role": "user", "content": "w1 " * CONTEXT}], "stream": True}, 400, "100002 tokens"),
        ({"max_tokens": CONTEXT}, 400, "context of 100000"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"n": 2}, 400, "n: "),
        ({"logit_bias": {"64": 1}}, 400, "token 64"),
        ({"generation_config": "{}"}, 400, "generation_config: not supported"),
        ({"chat_template_kwargs": {"chat_template": "w1"}}, 400, "holds chat_template"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(client, body, status, cause):
    got, text = post(client, "/v1/chat/completions", {"messages": HELLO} | body if isinstance(body, dict) else body)
    assert got == status
    assert cause in json.loads(text)["error"]["message"]


def test_a_form_is_not_a_request(client):
    assert post(client, "/v1/chat/completions", {"messages": HELLO}, "text/plain")[0] == 415


def test_a_client_that_hangs_up_does_not_hold_up_the_next(client, folder, ask, expected):
    with client.chat.completions.create(model=folder, messages=HELLO, stream=True) as stream:
        next(stream), next(stream)
        with pytest.raises(openai.APITimeoutError):  # this one leaves while it is queued
            ask(max_tokens=None, timeout=0.2)
    with pytest.raises(openai.APITimeoutError):
        ask(max_tokens=None, timeout=0.3)
    assert ask(timeout=20)[0] == expected()


@pytest.mark.skipif(serving.SPAWNS, reason="the model is in another process")
@pytest.mark.parametrize(
    ("fault", "stream", "cause"),
    [
        (torch.OutOfMemoryError(), False, "too little memory"),
        (torch.OutOfMemoryError(), True, "too little memory"),
        (RuntimeError('a "fault"\n\nof two lines'), True, 'a "fault"\n\nof two lines'),
    ],
    ids=["memory", "memory, streamed", "other"],
)
def test_a_failed_answer_names_its_cause_and_the_next_is_served(ask, expected, fault, stream, cause):
    with mock.patch.object(Decoder, "generate", side_effect=fault), pytest.raises(openai.APIError, match=cause):
        ask(stream=stream, stop="never")
    assert ask()[0] == expected()


def test_the_command_fails_quickly_and_clearly(folder, tmp_path, monkeypatch):
    def error(*arguments):
        result = CliRunner().invoke(app, ["serve", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 1
        return result.stderr.splitlines()[-1]

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert error(folder, "--port", port).startswith(f"error: cannot listen on 127.0.0.1 port {port}: Address")
    assert "no config.json" in error(tmp_path, "--port", 0)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert error(folder, "--port", 0) == "error: serve needs uvicorn: in anymoe's clone, pip install '.[serve]'"


@pytest.mark.hub
def test_granite_gives_twenty_requests_at_once_their_own_answers(tmp_path):
    """Its own template would make each prompt five times as long, and a CPU pays for every token."""
    for file in Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.safetensors"])).iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    starts = "abcdhijpuwABCDEFGOQU"  # of three letters in a row, whose fourth it is sure of

    def ask(index):
        letters = "".join(f" {chr(ord(starts[index]) + step)}" for step in range(3))
        options = {"model": str(tmp_path), "messages": [{"role": "user", "content": letters}], "max_tokens": 1}
        reply = client.chat.completions.create(**options, stream=bool(index % 2), timeout=300)
        if index % 2:
            return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
        return reply.choices[0].message.content

    with served(Source(str(tmp_path))) as client, ThreadPoolExecutor(20) as pool:
        assert list(pool.map(ask, range(20))) == [f" {chr(ord(start) + 3)}" for start in starts]


@pytest.mark.exhaustive
def test_a_peft_folder_is_served(folder, tmp_path):
    peft, tokenizer = pytest.importorskip("peft"), Source(folder).tokenizer()
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_alpha=64)
    model = peft.get_peft_model(anymoe.load(folder, quantize="nvfp4", device_map=DEVICE), config)
    model.save_pretrained(tmp_path)

    def greedy():
        prompt = tokenizer("user w1 assistant", return_tensors="pt").input_ids.to(DEVICE)
        return tokenizer.decode(model.generate(input_ids=prompt, max_new_tokens=8, do_sample=False)[0, 3:])

    with served(Source(folder, quantize="nvfp4", adapters=tmp_path)) as client:
        reply = client.chat.completions.create(model=folder, messages=HELLO, max_tokens=8, temperature=0)
    assert reply.choices[0].message.content.strip() == greedy()
    with model.disable_adapter():
        assert reply.choices[0].message.content.strip() != greedy()
