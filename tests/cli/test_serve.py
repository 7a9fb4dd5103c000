"""The API, on a tiny model. tests/models/server has the families' answers."""

import json
import signal
import socket
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal
from unittest import mock

import pytest
import torch
from huggingface_hub import snapshot_download
from servers import byte_tokenizer, running, send
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, MixtralConfig, PreTrainedTokenizerFast
from typer.testing import CliRunner

import anymoe
from anymoe.cli import app
from anymoe.models.generate.batching import Batcher
from anymoe.models.generate.encoder import Encoder
from anymoe.models.generate.source import Source
from anymoe.models.generate.step import Step

openai, pydantic = pytest.importorskip("openai"), pytest.importorskip("pydantic")
serving = pytest.importorskip("anymoe.models.server.app")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, of /v1/completions

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WORDS = ["<unknown>", "user", "assistant", "system", "tool", *(f"w{i}" for i in range(59))]
TEMPLATE = (
    "{% for m in messages %}{{ raise_exception('no w58, please') if m.content == 'w58' }}{{ m.role }} {{ m.content }} "
    "{% for call in m.tool_calls %}{{ call.function.arguments.word }} {% endfor %}{% endfor %}"
    "{{ extra }} assistant"
)
CONTEXT = 100_000  # an answer that long would outlast the client's patience
HELLO = [{"role": "user", "content": "w1"}]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CHAT = "/v1/chat/completions"


def served(source):
    return running(serving.build(source))


def save_model(folder, vocabulary):
    sizes = {"vocab_size": vocabulary, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = MixtralConfig(**sizes, max_position_embeddings=CONTEXT, eos_token_id=None)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("a@model "), 64)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<unknown>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def client(folder):
    with served(Source(folder, quantize="nvfp4")) as client:
        yield client


@pytest.fixture(scope="module")
def model(folder):
    return anymoe.load(folder, quantize="nvfp4", device_map=DEVICE)


@pytest.fixture(scope="module")
def expected(model):
    """What transformers' own `generate` makes of the packed model."""

    def expected(seen="user w1 assistant", **options):
        ids = torch.tensor([[WORDS.index(word) for word in seen.split()]], device=DEVICE)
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


@pytest.mark.parametrize("stream", [False, True])
def test_answers_as_the_packed_model_does_and_leaves_a_stop_string_out(ask, expected, stream):
    text = expected()
    assert ask(stream=stream) == ask(stream=stream, stop=["never", "w1 w1 w1 w1 w1"]) == (text, "length")
    stop = text[text.index(" ", 8) - 1 :][:4]  # from within one token to within the next
    assert ask(stream=stream, stop=stop, max_tokens=None) == (text[: text.index(stop)], "stop")


def test_a_stream_ends_with_done(client):
    body = b"\xef\xbb\xbf" + json.dumps({"messages": HELLO, "max_completion_tokens": 2, "stream": True}).encode()
    status, text = send(client, CHAT, body)
    *_, last, done, _ = text.split("\n\n")
    assert (status, done) == (200, "data: [DONE]")
    assert json.loads(last.removeprefix("data: "))["usage"]["total_tokens"] == 5


def test_seeded_requests_at_once_each_get_their_own_sample(ask):
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda seed: ask(stream=seed > 1, seed=seed, temperature=2, top_p=0.9)[0], range(4)))
    assert texts == [ask(seed=seed, temperature=2, top_p=0.9)[0] for seed in range(4)]
    assert len(set(texts)) == 4


def test_biases_and_penalties(ask):
    assert ask(logit_bias={"5": 100})[0].split() == ["w0"] * 8
    # Only two tokens have a chance. Each use costs one of them more, until the other is ahead.
    counts = [
        ask(logit_bias={"5": 100, "6": 90}, max_tokens=24, **penalty)[0].split().count("w1")
        for penalty in ({}, {"frequency_penalty": 2})
    ]
    assert counts[0] == 0 < counts[1] < 12


def test_roles_parts_calls_and_variables_reach_the_template(ask, expected):
    call = {"id": "1", "type": "function", "function": {"name": "w6", "arguments": '{"word": "w4"}'}}
    messages = [
        {"role": "developer", "content": "w2"},
        {"role": "user", "content": [{"type": "text", "text": "w"}, {"type": "text", "text": "3"}]},
        {"role": "assistant", "content": "w8", "tool_calls": [call], "refusal": None},
        {"role": "tool", "content": "w5", "tool_call_id": "1"},
    ]
    text, _ = ask(messages, extra_body={"chat_template_kwargs": {"extra": "w7"}})
    assert text == expected("system w2 user w3 assistant w8 w4 tool w5 w7 assistant")


def test_n_choices_are_the_samples_of_seeds_in_a_row(client, folder, ask):
    options = {"model": folder, "messages": HELLO, "max_tokens": 8, "n": 2, "seed": 5, "temperature": 2}
    texts = [ask(seed=seed, temperature=2)[0] for seed in (5, 6)]
    reply = client.chat.completions.create(**options)
    assert [choice.message.content for choice in reply.choices] == texts
    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    pieces = [chunk.choices[0] for chunk in chunks]
    assert ["".join(piece.delta.content or "" for piece in pieces if piece.index == i) for i in (0, 1)] == texts
    assert (last.choices, last.usage) == ([], reply.usage)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 16)


@torch.no_grad()
def own_logprobs(model, words):
    ids = torch.tensor([[WORDS.index(word) for word in words]], device=DEVICE)
    return model(ids).logits[0, :-1].float().log_softmax(-1).cpu(), ids[0, 1:].cpu()


def test_logprobs_are_the_models_own_whatever_steers_the_sampling(client, folder, model):
    steering = {"temperature": 0.5, "logit_bias": {"9": 3}, "extra_body": {"repetition_penalty": 2}}
    options = {"model": folder, "messages": HELLO, "max_tokens": 3, "logprobs": True, "top_logprobs": 2, "seed": 0}
    [choice] = client.chat.completions.create(**options, **steering).choices
    logprobs, ids = (x[2:] for x in own_logprobs(model, ["user", "w1", "assistant", *choice.message.content.split()]))
    for entry, row, id in zip(choice.logprobs.content, logprobs, ids, strict=True):
        assert (entry.token, bytes(entry.bytes).decode()) == (f" {WORDS[id]}",) * 2
        assert entry.logprob == pytest.approx(row[id].item(), abs=0.02)
        assert [other.logprob for other in entry.top_logprobs] == pytest.approx(row.topk(2).values.tolist(), abs=0.02)


def test_completions_echo_and_score_their_prompts(client, folder, model, expected, monkeypatch):
    monkeypatch.setattr("anymoe.models.generate.sampling._ROWS", 2)
    prompts = ["w1 w2 w3 w4", "w9"]
    as_ids = [[WORDS.index(word) for word in prompt.split()] for prompt in prompts]
    reply = client.completions.create(model=folder, prompt=as_ids, max_tokens=8, echo=True, logprobs=1)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        assert choice.text == f"{prompt} {expected(prompt)}"
        logprobs, ids = own_logprobs(model, choice.text.split())
        first, *scores = choice.logprobs.token_logprobs
        assert (first, scores) == (None, pytest.approx(logprobs.gather(1, ids[:, None])[:, 0].tolist(), abs=0.02))
        best = [max(row.values()) for row in choice.logprobs.top_logprobs[1:]]
        assert best == pytest.approx(logprobs.amax(1).tolist(), abs=0.02)
        assert [choice.text[at:].split()[0] for at in choice.logprobs.text_offset] == choice.text.split()
    [alone] = client.completions.create(model=folder, prompt=prompts[0], max_tokens=0, echo=True, logprobs=0).choices
    assert alone.text == prompts[0]
    assert alone.logprobs.token_logprobs[1:] == pytest.approx(reply.choices[0].logprobs.token_logprobs[1:4], abs=0.02)
    stream = client.completions.create(model=folder, prompt="w9", max_tokens=8, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == " " + expected("w9")


def test_what_clients_send_for_no_setting_is_accepted(client, expected):
    call = {"id": None, "function": {"name": "w6", "arguments": ""}}
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call], "name": None}]
    body = dict.fromkeys(["n", "tools", "tool_choice", "logprobs", "stream", "seed", "functions", "response_format"])
    body |= {"top_k": -1, "temperature": 0, "prompt_cache_key": "a", "safety_identifier": "b", "max_tokens": -1}
    text = expected("user w1 assistant assistant")
    stop = text[len(text) // 2 :]
    _, reply = send(client, CHAT, body | {"messages": messages, "stop": ["", stop]})
    assert json.loads(reply)["choices"][0]["message"]["content"] == text[: text.index(stop)]
    assert send(client, CHAT, {"messages": HELLO, "stop": "", "max_tokens": 1})[0] == 200


def test_serves_only_the_model_named(client, folder, ask, tmp_path):
    assert [model.id for model in client.models.list()] == [folder]
    with pytest.raises(openai.NotFoundError, match="has only"):
        ask(model=str(tmp_path))
    assert client.models.retrieve(folder) == client.models.list().data[0]
    with pytest.raises(openai.NotFoundError, match="has only"):
        client.models.retrieve("other")
    for path in ("/load_model", "/docs", "/v1/responses"):
        status, text = send(client, path, {"model": str(tmp_path)})
        assert status == 404
        assert f"'{path}', but this server has only /v1/chat/completions, /v1/completions, " in text


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"messages": [', 400, "Invalid JSON"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "Invalid JSON"),
        (b"[]", 400, "the body"),
        (b" " * ((8 << 20) + 1), 413, "8 MiB"),
        ({"messages": []}, 400, "messages"),
        ({"messages": HELLO * 20_001}, 400, "at most 20000"),
        ({"messages": [{"role": "user"}]}, 400, "content is missing"),
        ({"messages": [{"role": "king", "content": "w1"}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user", "content": "w58"}]}, 400, "no w58, please"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]},
            400,
            "should be 'text'",
        ),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"n": 129}, 400, "n: "),
        ({"tools": [{"type": "function", "function": {"name": "w6"}}]}, 400, "no known form of tool calls"),
        ({"tool_choice": "required"}, 400, "no such function"),
        ({"response_format": {"type": "json_object"}}, 400, "no end token"),
        ({"logit_bias": {"64": 1}}, 400, "token 64"),
        ({"generation_config": "{}"}, 400, "generation_config: not supported"),
        ({"chat_template_kwargs": {"chat_template": "w1"}}, 400, "holds chat_template"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(client, body, status, cause):
    got, text = send(client, CHAT, {"messages": HELLO} | body if isinstance(body, dict) else body)
    assert got == status
    assert cause in json.loads(text)["error"]["message"]


def test_a_token_beyond_the_vocabulary_never_reaches_the_model(client, folder):
    with pytest.raises(openai.BadRequestError, match="holds token 64"):
        client.completions.create(model=folder, prompt=[1, 64])


def test_a_large_bad_body_costs_a_small_multiple_of_its_size(client, ask):
    body = b'{"messages": [' + b"1," * (1 << 20) + b"1]}"
    tracemalloc.start()
    try:
        status, text = send(client, CHAT, body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (status, "JSON values" in text, peak < 5 * len(body)) == (400, True, True)

    with mock.patch.object(Encoder, "_encode", autospec=True, side_effect=Encoder._encode) as encode:
        with pytest.raises(openai.BadRequestError, match="context of 100000"):
            ask([{"role": "user", "content": "1, " * (2 << 20)}], stream=True)
        assert 3 * CONTEXT < sum(len(call.args[1]) for call in encode.call_args_list) < 4 * CONTEXT


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://[::1]:2"}, 200),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ],
)
def test_a_web_page_is_not_served(client, headers, status):
    assert send(client, CHAT, {"messages": HELLO, "max_tokens": 1}, **headers)[0] == status


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    """The command's own server, for a model that writes bytes and has an end token."""
    save_model(folder := tmp_path_factory.mktemp("bytes"), 272)  # more than the tokenizer has
    byte_tokenizer("{{ messages[0].content }}", ["<end>"]).save_pretrained(folder)
    arguments = ["serve", str(folder), "--port", "0", "--served-model-name", "tiny", "--max-model-len", "64"]
    with (
        mock.patch("uvicorn.Server.run", autospec=True) as run,
        mock.patch("gc.freeze"),
        mock.patch("sys.setswitchinterval"),
    ):
        assert CliRunner().invoke(app, arguments, env={"ANYMOE_API_KEY": "key"}).exit_code == 0
    with running(run.call_args.args[0], "key") as client:
        yield client


def test_the_commands_key_name_and_length_hold(keyed):
    assert [(model.id, model.max_model_len) for model in keyed.models.list()] == [("tiny", 64)]
    with pytest.raises(openai.AuthenticationError):
        keyed.with_options(api_key="kex").chat.completions.create(model="tiny", messages=HELLO)
    assert [send(keyed, path)[0] for path in ("/v1/models", "/v1/models/tiny", "/health")] == [401, 401, 200]
    assert send(keyed, "/v1/models", Host="proxy.example", Authorization="Bearer key")[0] == 200
    for prompt, wanted in (("a" * 64, 1), ("a" * 60, 5)):
        with pytest.raises(openai.BadRequestError, match="context of 64") as caught:
            keyed.completions.create(model="tiny", prompt=prompt, max_tokens=wanted)
        assert caught.value.code == "context_length_exceeded"


def test_an_end_token_ends_the_answer_unless_it_is_ignored(keyed):
    for ignore, end in ((False, ("stop", 1)), (True, ("length", 4))):
        options = {"logit_bias": {"256": 100}, "extra_body": {"ignore_eos": ignore}}
        reply = keyed.completions.create(model="tiny", prompt="a" * 60, max_tokens=-1, **options)
        assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("", *end)


def test_a_random_model_follows_a_schema(keyed):
    class Answer(pydantic.BaseModel):
        a: Literal["é", "x"]
        b: bool

    reply = keyed.chat.completions.parse(model="tiny", messages=HELLO, response_format=Answer, temperature=2, seed=0)
    assert isinstance(reply.choices[0].message.parsed, Answer)
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "colour"}}}
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        keyed.chat.completions.create(model="tiny", messages=HELLO, response_format=form)


def test_a_client_that_hangs_up_does_not_hold_up_the_next(client, folder, ask, expected):
    with client.chat.completions.create(model=folder, messages=HELLO, stream=True) as stream:
        next(stream), next(stream)
        with pytest.raises(openai.APITimeoutError):
            ask(max_tokens=None, timeout=0.2)
    with pytest.raises(openai.APITimeoutError):
        ask(max_tokens=None, timeout=0.3)
    assert ask(timeout=20)[0] == expected()


def test_a_server_that_shuts_down_tells_its_clients(folder, monkeypatch):
    monkeypatch.setattr(serving, "_GRACE", 0)
    with running(server := serving.build(Source(folder, graphs=False))) as client:
        stream = client.chat.completions.create(model=folder, messages=HELLO, stream=True)
        usual = signal.getsignal(signal.SIGINT)
        server.handle_exit(signal.SIGINT, None)
        assert signal.signal(signal.SIGINT, usual) == signal.SIG_DFL  # for a second Ctrl-C
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


def test_a_full_queue_answers_429(client, folder, ask, monkeypatch):
    monkeypatch.setattr("anymoe.models.server.engine.QUEUE", 2)
    release, step = threading.Event(), Batcher.step
    monkeypatch.setattr(Batcher, "step", lambda self: release.wait(60) and step(self))
    with client.chat.completions.create(model=folder, messages=HELLO, stream=True, n=2, max_tokens=2) as stream:
        with pytest.raises(openai.RateLimitError):
            ask()
        release.set()
        list(stream)
    assert ask(max_tokens=1)[1] == "length"


@pytest.mark.parametrize(
    ("fault", "stream", "cause"),
    [
        (torch.OutOfMemoryError(), False, "too little memory"),
        (torch.OutOfMemoryError(), True, "too little memory"),
        (KeyError("a fault"), False, "500.*a fault"),
        (RuntimeError('a "fault"\n\nof two lines'), True, 'a "fault"\n\nof two lines'),
    ],
    ids=["memory", "memory, streamed", "other", "other, streamed"],
)
def test_a_failed_answer_names_its_cause_and_the_next_is_served(ask, expected, fault, stream, cause):
    with mock.patch.object(Step, "__call__", side_effect=fault), pytest.raises(openai.APIError, match=cause):
        ask(stream=stream, stop="never")
    assert ask()[0] == expected()


def test_a_runner_that_breaks_fails_its_answers_and_the_health_check(folder):
    with (
        served(Source(folder, graphs=False)) as client,
        mock.patch.object(Batcher, "step", side_effect=OSError("gone")),
    ):
        for _ in range(2):
            with pytest.raises(openai.InternalServerError, match="needs a restart: gone"):
                client.chat.completions.create(model=folder, messages=HELLO)
        assert send(client, "/health")[0] == 503


def test_usage_counts_the_tokens_of_an_earlier_turn_as_cached(client, folder):
    replies = [client.completions.create(model=folder, prompt="w7 " * size, max_tokens=1) for size in (140, 152)]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 128]


def test_the_command_fails_quickly_and_clearly(folder, tmp_path, monkeypatch):
    monkeypatch.delenv("ANYMOE_API_KEY", raising=False)

    def error(*arguments):
        result = CliRunner().invoke(app, ["serve", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 1
        return result.stderr.splitlines()[-1]

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert error(folder, "--port", port).startswith(f"error: cannot listen on 127.0.0.1 port {port}: Address")
    with mock.patch("socket.create_server", side_effect=AssertionError("it listens")):
        assert "needs --api-key" in error(folder, "--host", "0.0.0.0")
    assert "at most the model's context" in error(folder, "--port", 0, "--max-model-len", CONTEXT + 1)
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
