"""Replaying a recorded step, after a prompt in chunks, must give what the model's own forward pass gives."""

import pytest
import torch
from accelerate import dispatch_model
from transformers import AutoConfig, AutoModelForImageTextToText, Qwen3NextConfig

import anymoe
from answers import assert_own_logprobs, finish, trace
from anymoe.models.generate import decoder, static_cache
from anymoe.models.generate.decoder import Decoder
from anymoe.models.generate.job import Job, Sampling
from anymoe.models.generate.runner import open_runner
from anymoe.models.generate.source import context_length

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
WIDE = {"hidden_size": 64, "intermediate_size": 32, "eos_token_id": None}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
MODELS = {
    "mixtral": GROUPED | {"sliding_window": 7},
    "llama4_text": {"num_hidden_layers": 2, "attention_chunk_size": 4, "floor_scale": 3, "no_rope_layers": [1, 0]},
    "deepseek_v3": {"moe_intermediate_size": 32},
    "qwen3_next": LINEAR | {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2},
}
SMALL = GROUPED | {"vocab_size": 64, "num_experts_per_tok": 2, "num_hidden_layers": 2}
EXPERTS = {"n_routed_experts": 4, "moe_intermediate_size": 16}
MAMBA = {"mamba_num_heads": 2, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1, "chunk_size": 8}
OTHERS = {
    "jamba": {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
    "nemotron_h": EXPERTS | MAMBA | {"hybrid_override_pattern": "M*E", "moe_shared_expert_intermediate_size": 16},
}
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}}
SAMPLE = Sampling(1.5, 20, 0.95, repetition_penalty=1.2)


@pytest.fixture
def recordings(monkeypatch):
    """The capacity of each step recorded. The cache starts at 16 tokens, and from 32 on grows by 32."""
    record, seen = decoder.record if torch.cuda.is_available() else trace, []
    monkeypatch.setattr(decoder, "record", lambda f, *a, **k: (seen.append(f.capacity), record(f, *a, **k))[1])
    monkeypatch.setattr(decoder, "on_gpu", lambda model: True)
    monkeypatch.setattr(decoder, "SMALLEST", 16)
    monkeypatch.setattr(decoder, "STRIDE", 32)
    monkeypatch.setattr(decoder, "CHUNK", 5)
    monkeypatch.setattr(static_cache, "PAGE", 16)
    return seen


@pytest.fixture
def tiny_config(tiny_config):
    def config(family, **changes):
        if family in OTHERS:
            return AutoConfig.for_model(family, **SMALL | OTHERS[family] | changes)
        if family != "qwen3_next":
            return tiny_config(family, **changes)
        sizes = {"vocab_size": 64, "num_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
        return Qwen3NextConfig(
            **sizes | GROUPED, moe_intermediate_size=16, shared_expert_intermediate_size=16, **changes
        )

    return config


@pytest.fixture
def build(tiny):
    def build(family, **changes):
        model = anymoe.patch(tiny(family, **WIDE | MODELS.get(family, {}) | changes))
        return model.to("cuda" if torch.cuda.is_available() else "cpu")

    return build


def assert_same(runner, prompt, count, **options):
    [answer] = finish(runner, [Job(prompt, count, SAMPLE, 1, logprobs=3, **options)])
    assert_own_logprobs(runner.model, answer)
    return answer


@pytest.mark.parametrize("family", MODELS)
def test_replays_match_transformers_past_windows_and_across_prompts(build, recordings, family, capsys):
    runner = Decoder(build(family))
    assert_same(runner, [5, 9, 33, 7, 21, 60, 4, 4, 9, 8, 30, 11], 10)
    assert_same(runner, [8, 4], 9)  # on what the first has left in the caches
    assert (recordings, runner._continues, capsys.readouterr().err) == ([16, 32], True, "")


def test_the_comparison_would_see_a_cache_that_was_not_loaded(build, recordings, monkeypatch):
    monkeypatch.setattr(static_cache.DecodeStep, "load", lambda *_: None)
    with pytest.raises(AssertionError, match="not close"):
        assert_same(Decoder(build("mixtral")), [5, 9, 33, 7, 21], 3)


def test_the_cache_grows_and_an_end_token_ends_the_answer(build, recordings):
    model, prompt = build("mixtral"), list(range(3, 63))
    tokens = assert_same(runner := Decoder(model), prompt, 8).tokens
    assert (recordings, list(runner._steps)) == ([64, 96], [96])
    model.generation_config.eos_token_id = [tokens[62]]
    assert assert_same(Decoder(model, graphs=False), prompt, 8).tokens == tokens[: tokens.index(tokens[62], 60) + 1]


@pytest.mark.parametrize("family", MODELS)
def test_the_next_turn_costs_its_new_tokens(build, family):
    runner = Decoder(build(family), serving=True)
    first = assert_same(runner, prompt := list(range(3, 33)), 3)
    second = assert_same(
        runner, prompt[:-2] + [9] * 12, 3
    )  # as when a template drops the tokens that opened the answer
    again, scored = (assert_same(runner, second.job.prompt, 2, score_prompt=score) for score in (False, True))
    other = assert_same(runner, [2, *second.job.prompt], 2)
    assert [answer.cached_tokens for answer in (first, second, again, scored, other)] == [0, 22, 32, 0, 0]


def test_a_model_that_forgets_between_chunks_takes_its_prompt_whole(build, recordings):
    model = build("mixtral")
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    runner = Decoder(model, serving=True, graphs=False)
    assert [assert_same(runner, list(range(3, 33)), 1).cached_tokens for _ in range(2)] == [0, 0]


def test_a_state_that_is_dropped_between_chunks_is_seen_however_faint(build):
    model = build("jamba")
    model.model.layers[0].mamba.out_proj.weight.data *= 1e-3
    runner = Decoder(model, serving=True, graphs=False)
    assert [assert_same(runner, list(range(3, 23)), 1).cached_tokens for _ in range(2)] == [0, 0]


@pytest.mark.exhaustive
def test_a_model_that_keeps_one_row_of_logits_and_widens_it_scores_and_continues(build):
    runner = Decoder(model := build("nemotron_h"), serving=True, graphs=False)
    assert_same(runner, prompt := list(range(3, 23)), 2, score_prompt=True)
    model.bfloat16().lm_head.register_forward_hook(lambda _, x, y: y * (1.03 if y.shape[1] == 8 else 1))  # as rounding
    answers = finish(Decoder(model, serving=True, graphs=False), [Job(prompt, 1)] * 2)
    assert [answer.cached_tokens for answer in answers] == [0, 12]


@pytest.mark.exhaustive
def test_a_window_that_starts_after_the_first_call_gets_its_prompt_whole(monkeypatch):
    monkeypatch.setattr(decoder, "CHUNK", 9)
    text = SMALL | EXPERTS | WIDE | {"sliding_window": 10, "initializer_range": 0.2}
    sight = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "unlimited_ocr", text_config=text, vision_config={"sam_config": sight, "encoder_config": sight}
    )
    model = anymoe.patch(AutoModelForImageTextToText.from_config(config).eval())
    assert_same(Decoder(model), list(range(3, 43)), 2)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_the_first_layer_may_be_offloaded(build, family, tmp_path):
    model = build(family).cpu()
    [expected] = finish(Decoder(model), [job := Job([5, 9, 33], 4)])
    places = dict.fromkeys(["model.layers", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    dispatch_model(model, places | {"model.embed_tokens": "disk"}, offload_dir=tmp_path)
    assert finish(open_runner(model, 16, serving=False), [job])[0].tokens == expected.tokens


def test_a_server_starts_though_its_larger_graphs_do_not_fit(build, recordings, monkeypatch):
    def record(step, device, check):
        if step.capacity > 32:
            raise torch.OutOfMemoryError
        return step

    monkeypatch.setattr(decoder, "record", record)
    monkeypatch.setattr(decoder, "SMALLEST", 32)
    monkeypatch.setattr(decoder, "STRIDE", 64)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    assert_same(Decoder(build("mixtral"), serving=True), [5, 9], 3)


def test_a_failure_or_a_hang_up_ends_only_its_own_answer(build):
    model = build("deepseek_v3")
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: 1 / 0 if ids[0].numel() == 2 else None)

    def hang_up(step, answers):
        answers[0].cancelled = answers[2].cancelled = step > 2

    jobs = [Job(prompt, count, logprobs=1) for prompt, count in (([5], 999), ([1, 1], 3), ([6], 3), ([7], 3))]
    running, bad, waiting, good = finish(Decoder(model, graphs=False), jobs, hang_up)
    assert (len(running.made), "by zero" in str(bad.error), waiting.made) == (2, True, [])
    assert_own_logprobs(model, good)


@pytest.mark.parametrize("reason", ["needs the host", "several places", "takes no mask", "cannot hold"])
def test_where_a_graph_would_be_wrong_it_decodes_without_and_says_so_once(
    build, recordings, reason, capsys, monkeypatch
):
    model = build("mixtral", sliding_window=None, head_dim=16, **DYNAMIC_ROPE if reason == "needs the host" else {})
    if reason == "several places":
        model.register_buffer("offloaded", torch.empty(1, device="meta"))
    elif reason == "takes no mask":
        monkeypatch.setitem(static_cache.ATTENTION_FUNCTIONS, "other", static_cache.ATTENTION_FUNCTIONS["sdpa"])
        model.config._attn_implementation = "other"
    elif reason == "cannot hold":
        monkeypatch.setattr(static_cache, "_GROWING", ())
    runner = Decoder(model)
    for _ in range(2):
        assert_same(runner, [5, 9, 33], 8)
    [line] = [line for line in capsys.readouterr().err.splitlines() if "CUDA graphs" in line]
    assert reason in line


def test_a_rope_factor_stretches_the_context(tiny_config):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
    assert context_length(tiny_config("qwen3_moe", max_position_embeddings=40)) == 40
    assert context_length(tiny_config("qwen3_moe", max_position_embeddings=40, rope_parameters=yarn)) == 128


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["deepseek_v3", "llama4_text"])
def test_in_bf16_a_graph_gives_the_bits_of_its_step_run_eagerly(build, family, monkeypatch, capsys):
    model = build(family).bfloat16()
    jobs = [Job([5, 9, 33], 30, logprobs=5), Job([*range(3, 63)] * 4, 60, SAMPLE, 1, logprobs=5)]  # 300 outgrow a cache
    replayed = finish(Decoder(model), jobs)
    monkeypatch.setattr(decoder, "record", lambda function, device, check: function)
    assert [answer.made for answer in replayed] == [answer.made for answer in finish(Decoder(model), jobs)]
    assert [len(answer.made) for answer in replayed] == [30, 60]
    assert "CUDA graphs" not in capsys.readouterr().err
