"""An answer in a batch is what the model's own forward pass gives for it alone."""

import copy
import os
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import anymoe
from answers import assert_own_logprobs, finish, trace
from anymoe.formats import pack
from anymoe.models.generate import runner, step
from anymoe.models.generate.batching import Batcher
from anymoe.models.generate.decoder import Decoder
from anymoe.models.generate.fused import FAMILIES, Fused
from anymoe.models.generate.job import Job, Sampling
from anymoe.models.generate.source import TooLong
from anymoe.models.generate.step import Limits
from anymoe.nn.stacks import find_stacks, stacks_of

GPU = torch.cuda.is_available()
COMMON = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2, "hidden_size": 64}
COMMON |= {"intermediate_size": 32, "eos_token_id": None}
MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
MODELS = {
    "qwen3_moe": {"moe_intermediate_size": 32},
    "gpt_oss": {"sliding_window": 20},
    "mixtral": {"sliding_window": 70},
    "granitemoe": MULTIPLIERS | {"attention_multiplier": 0.1},
    "glm4_moe": {"use_qk_norm": True, "attention_bias": True, "first_k_dense_replace": 1, "num_attention_heads": 6},
    "olmoe": {"sliding_window": 40},  # which only its cache heeds
}
SAMPLE = Sampling(1.5, 20, 0.95, 0.01, 1.2)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(3, 63), k=length)


@pytest.fixture
def build(tiny):
    def build(family="qwen3_moe", **changes):
        model = tiny(family, **COMMON | MODELS.get(family, {}) | changes)
        for parameter in model.parameters():
            if parameter.ndim == 1:  # gains, biases and sinks
                torch.nn.init.uniform_(parameter, 0.3, 1.2)
        return anymoe.patch(model).to("cuda" if GPU else "cpu")

    return build


@pytest.fixture
def serve(monkeypatch):
    """Batches of 4 requests and 48 tokens."""
    monkeypatch.setattr(runner, "_limits", lambda device, length, serving: Limits(4, 48, length))
    return lambda model, **options: runner.open_runner(model, 300, serving=True, **options)


@pytest.mark.parametrize("family", MODELS)
def test_chunked_and_mixed_batches_match_the_models_own_forward(build, serve, family, capsys):
    batcher = serve(model := build(family))
    assert (type(batcher._step._forward) is Fused, batcher.graphs) == (family in FAMILIES, GPU)
    lengths = [(130, 4), (1, 9), (49, 2), (62, 5), (7, 1)]
    jobs = [Job(prompt(size, size), new, SAMPLE, logprobs=3) for size, new in lengths]
    for answer in finish(batcher, jobs):
        assert len(answer.made) == answer.job.max_tokens
        assert_own_logprobs(model, answer)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("family", ["gpt_oss", pytest.param("olmoe", marks=pytest.mark.exhaustive)])
def test_every_graph_is_recorded_beforehand_and_padding_changes_nothing(build, serve, family, monkeypatch):
    record, seen = step.record if GPU else trace, []
    monkeypatch.setattr(step, "record", lambda *a, **k: (seen.append(a), record(*a, **k))[1])
    monkeypatch.setattr(step, "_MIXED", (48,))
    monkeypatch.setattr(step, "_DECODING", (1, 4))
    monkeypatch.setattr(runner, "on_gpu", lambda model: True)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", torch.cuda.graph_pool_handle if GPU else lambda: None)
    batcher = serve(model := build(family))
    monkeypatch.setattr(batcher._step, "_forward", None)
    for answer in finish(batcher, [Job(prompt(size), 3 + size // 10, logprobs=2) for size in (5, 70, 20)]):
        assert_own_logprobs(model, answer)
    assert len(seen) == 3


@pytest.mark.parametrize(("rows", "fused"), [(slice(0, 6), True), (slice(0, 16), False)])
def test_the_comparison_forgives_a_few_flipped_experts_and_no_more(build, serve, rows, fused, monkeypatch):
    def flipping(*args, **kwargs):
        ids, weights = anymoe.route(*args, **kwargs)
        ids[rows] = (ids[rows] + 1) % 4
        return ids, weights

    monkeypatch.setattr("anymoe.models.generate.fused.route", flipping)
    assert (type(serve(build(), graphs=False)._step._forward) is Fused) == fused


def test_rules_of_the_generation_config_that_are_not_applied_are_named(build, serve, capsys):
    (model := build()).generation_config.update(no_repeat_ngram_size=3, min_length=0, typical_p=1.0)
    serve(model, graphs=False)
    assert capsys.readouterr().err == "The generation config's no_repeat_ngram_size will not be applied.\n"


def test_nccl_may_still_run_beside_graphs(build, serve):
    with mock.patch.dict(os.environ, WORLD_SIZE="2"):
        os.environ.pop("NCCL_GRAPH_MIXING_SUPPORT", None)
        assert type(serve(build(), graphs=False)) is Batcher
        assert "NCCL_GRAPH_MIXING_SUPPORT" not in os.environ


def test_a_layer_that_differs_from_the_fused_one_runs_itself(build, serve, capsys):
    model = build()
    model.model.layers[0].register_forward_hook(lambda module, inputs, output: output.flip(-1))
    assert_own_logprobs(model, *finish(serve(model), [Job(prompt(9), 3, logprobs=2)]))
    assert "not the fused one: its logits would differ" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("olmoe", {}, "logits would differ"),
        ("deepseek_v3", {"num_key_value_heads": 4}, "latent attention"),
        ("llama4_text", {"no_rope_layers": [1, 0]}, "chunked_attention"),
        ("llama4_text", {"no_rope_layers": [1, 0], "attention_chunk_size": None}, "scales its attention"),
        ("qwen3_moe", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}}, "dynamic"),
    ],
)
def test_a_model_that_a_batch_would_change_answers_one_at_a_time(build, serve, family, changes, reason, capsys):
    model = build(family, **changes)
    if family == "olmoe":  # now tokens meet outside the attention
        model.model.layers[0].register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    assert type(serve(model, graphs=False)) is Decoder
    assert reason in capsys.readouterr().err


def test_a_faint_layer_that_attends_by_itself_is_not_batched(build, serve, capsys):
    attention = (model := build("olmoe")).model.layers[1].self_attn
    attention.config = copy.deepcopy(model.config)
    attention.o_proj.weight.data *= 1e-3
    assert type(serve(model, graphs=False)) is Decoder
    assert "by itself" in capsys.readouterr().err


def test_a_checkpoints_own_code_is_not_taken_for_its_family(build, serve):
    model = build()
    model.__class__ = type("Own", (type(model),), {})
    model.model.layers[1].register_forward_hook(lambda module, inputs, output: output + 0.01)
    assert_own_logprobs(model, *finish(serve(model), [Job(prompt(9), 3, logprobs=2)]))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_next_turn_costs_its_new_tokens(build, serve, family):
    batcher = serve(model := build(family))
    [first] = finish(batcher, [Job(prompt(125), 6, logprobs=1)])
    jobs = [Job(first.tokens + prompt(12), 2, logprobs=1), Job([2, *first.tokens[1:]], 2, logprobs=1)]
    answers = finish(batcher, [*jobs, Job(first.tokens, 0, logprobs=1, score_prompt=True)])
    assert [answer.cached_tokens for answer in [first, *answers]] == [0, 128, 0, 0]
    for answer in answers:
        assert_own_logprobs(model, answer)


def test_a_full_cache_forgets_only_the_ends_of_its_oldest_conversations(build, serve):
    batcher = serve(build(num_hidden_layers=1), cache_tokens=8 * 64)
    answers = [finish(batcher, [Job(prompt(130, seed), 1)])[0] for seed in (0, 1, 2, 2, 1, 0)]
    assert [answer.cached_tokens for answer in answers] == [0, 0, 0, 128, 128, 64]


def test_an_answer_that_is_sent_back_keeps_its_place_in_the_queue(build, serve):
    batcher, ended = serve(build(num_hidden_layers=1), cache_tokens=2 * 64), {}
    jobs = [Job(prompt(size, seed), new) for seed, (size, new) in enumerate([(60, 9), (60, 9), (70, 1), (70, 1)])]
    finish(batcher, jobs, lambda _, answers: ended.update({i: 0 for i, one in enumerate(answers) if one.over}))
    assert {*[*ended][:2]} == {0, 1}


def varied_jobs(count, dice):
    def job():
        options = {"sampling": dice.choice([Sampling(), SAMPLE]), "seed": dice.randrange(99), "logprobs": 1}
        options |= dice.choice([{}, {"frequency_penalty": 1.0}, {"logit_bias": {5: 2}}, {"score_prompt": True}])
        return Job(prompt(dice.choice([3, 55, 60, 64, 120]), dice.randrange(2)), dice.randrange(1, 14), **options)

    return [job() for _ in range(count)]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 5))])
def test_a_full_cache_makes_answers_wait_and_changes_none(build, serve, seed, monkeypatch):
    model, jobs = build(num_hidden_layers=1), varied_jobs(12, random.Random(seed))
    roomy, tight = serve(model), serve(model, cache_tokens=3 * 64)
    scheduler, queued = tight._schedule._scheduler, []
    add = scheduler.add_waiting_request
    monkeypatch.setattr(scheduler, "add_waiting_request", lambda state: (queued.append(state), add(state)))

    def hang_up(step, answers):
        answers[3].cancelled = step > 2

    for place, answer in enumerate(finish(tight, jobs, hang_up)):
        if place != 3:
            assert answer.tokens == finish(roomy, [answer.job])[0].tokens
            assert_own_logprobs(model, answer)
    assert len(queued) > len(jobs)  # some were sent back
    assert (tight._schedule._tables, tight._reached, scheduler.has_pending_requests()) == ({}, {}, False)


def test_an_answer_stops_where_the_cache_does(build, serve, capsys):
    batcher = serve(build(), cache_tokens=64)
    fits, long = finish(batcher, [Job(prompt(60), 99), Job(prompt(64), 1)])
    assert (len(fits.tokens), fits.error, type(long.error)) == (64, None, TooLong)
    assert "holds 64 tokens, which is less than the context" in capsys.readouterr().err


@pytest.mark.parametrize("serving", [False, True])
def test_a_model_that_leaves_no_room_for_batches_still_answers(build, serving, monkeypatch):
    monkeypatch.setattr(runner, "_room", lambda cache, spare: 0)
    made = runner.open_runner(model := build(), 300, serving=serving, graphs=False)
    assert_own_logprobs(model, *finish(made, [Job(prompt(70), 2, logprobs=1)]))


@pytest.mark.parametrize("fault", ["NaN", "grammar", "raises"])
def test_one_answers_failure_ends_no_other(build, serve, fault):
    model, options = build(), {}
    batcher = serve(model, graphs=fault != "raises")
    jobs = [Job(prompt(size), 5, logprobs=1) for size in (9, 30)] + [Job(prompt(3), 1, logprobs=1, score_prompt=True)]
    if fault == "NaN":
        model.model.embed_tokens.weight.data[1] = torch.nan
    elif fault == "grammar":
        options["constraint"] = lambda: SimpleNamespace(allowed=lambda: torch.arange(64) == 7)  # it cannot advance
    else:
        model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: 1 / 0 if (ids[0] == 1).any() else None)
    bad, *good = finish(batcher, [Job([4, 1, 5], 5, **options), *jobs])
    assert {"NaN": "not finite", "grammar": "advance", "raises": "by zero"}[fault] in str(bad.error)
    for answer in good:
        assert_own_logprobs(model, answer)


@pytest.mark.parametrize(("place", "score"), [("sample", False), ("_scores", True)])
def test_too_little_memory_to_choose_or_score_ends_only_those_answers(build, serve, place, score):
    batcher, job = serve(model := build()), Job(prompt(5), 2 * (not score), logprobs=1, score_prompt=score)
    with mock.patch(f"anymoe.models.generate.sampling.{place}", side_effect=torch.OutOfMemoryError):
        assert type(finish(batcher, [job])[0].error) is MemoryError
    assert_own_logprobs(model, *finish(batcher, [job]))


def test_a_top_k_of_any_size_is_all_tokens(build, serve):
    huge, none = finish(serve(build()), [Job([5], 5, Sampling(2, top_k), seed=1) for top_k in (10**400, 0)])
    assert huge.tokens == none.tokens


def test_penalties_count_as_transformers_and_openai_do(build, serve):
    model, options = build(), {"frequency_penalty": 0.7, "presence_penalty": -0.9, "logit_bias": {9: 1.5}}
    model.generation_config.suppress_tokens = [*range(20, 64)]
    [answer] = finish(serve(model), [Job([5, 9, 5], 25, Sampling(repetition_penalty=1.4), **options)])
    logits = model(ids := torch.tensor([answer.tokens], device=model.device)).logits[0, :, :20].detach()
    for place in range(3, 28):
        scores = logits[place - 1] + 1.5 * (torch.arange(20, device=ids.device) == 9)
        seen, counts = ids[0, :place].bincount(minlength=20) > 0, ids[0, 3:place].bincount(minlength=20)
        scores = scores.where(~seen, torch.where(scores < 0, scores * 1.4, scores / 1.4))
        assert (scores - 0.7 * counts + 0.9 * (counts > 0)).argmax() == answer.tokens[place]


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", "nvfp4"), ("gpt_oss", "mxfp4"), ("glm4_moe", None)])
def test_in_bf16_with_the_real_limits_a_batch_is_within_rounding(build, family, format, capsys):
    model = build(family).bfloat16()
    for module, layout in find_stacks(model).values() if format else []:
        for name, weight in zip((layout.first, "down_proj"), stacks_of(module, layout)[:2], strict=True):
            delattr(module, name)
            setattr(module, name, pack(weight, format))
    batcher = runner.open_runner(model, 8192, serving=True)
    assert (type(batcher), batcher.graphs, capsys.readouterr().err) == (Batcher, True, "")
    answers = finish(batcher, [Job(prompt(size, size), 20, logprobs=0) for size in [5000, *range(1, 600, 2)]])
    for answer in answers[::30]:
        ids, first = torch.tensor([answer.tokens], device="cuda"), len(answer.job.prompt)
        own = model(ids).logits[0, first - 1 : -1].float().log_softmax(1).gather(1, ids[0, first:, None])[:, 0]
        assert (own.cpu() - torch.tensor([token.logprob for token in answer.made])).abs().median() < 0.1
