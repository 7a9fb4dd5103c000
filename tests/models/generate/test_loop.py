"""Replaying a recorded step must give what transformers' own `generate` gives.

Without a GPU, a trace stands for the CUDA graph: it too holds only tensor operations, with all Python state frozen.
"""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import Qwen3NextConfig

import anymoe
from anymoe.formats import pack
from anymoe.models.generate import loop, static_cache
from anymoe.models.generate.cuda_graph import NoGraph
from anymoe.models.generate.loop import Decoder
from anymoe.models.generate.source import context_length
from anymoe.nn.stacks import find_stacks, stacks_of

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
WIDE = {"hidden_size": 64, "intermediate_size": 32, "eos_token_id": None}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
MODELS = {
    "qwen3_moe": GROUPED | {"moe_intermediate_size": 32},
    "gpt_oss": GROUPED | {"num_hidden_layers": 2, "sliding_window": 4},
    "mixtral": GROUPED | {"sliding_window": 7},  # the prompt ends inside this window, and beyond gpt-oss's
    "llama4_text": {"num_hidden_layers": 2, "attention_chunk_size": 4, "floor_scale": 3, "no_rope_layers": [1, 0]},
    "deepseek_v3": {"moe_intermediate_size": 32},
    "qwen3_next": LINEAR | {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2},
}
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}}
SAMPLE = {"do_sample": True, "temperature": 1.5, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.2}


def trace(function, device, check):
    function()
    try:
        graph = make_fx(lambda: function())()
    except RuntimeError as error:
        if "value out of a tracing tensor" not in str(error):
            raise
        raise NoGraph("the model needs the host at every token") from error
    assert not [node for node in graph.graph.nodes if "lift_fresh" in str(node.target)], "a copy from the host"
    return graph


@pytest.fixture
def recordings(monkeypatch):
    """The capacity of each step recorded. The cache starts at 8 tokens, and from 16 on is long and grows by 16."""
    record, seen = loop.record if torch.cuda.is_available() else trace, []
    monkeypatch.setattr(loop, "record", lambda f, *a, **k: (seen.append(f.capacity), record(f, *a, **k))[1])
    monkeypatch.setattr(loop, "on_gpu", lambda model: True)
    monkeypatch.setattr(loop, "SMALLEST", 8)
    monkeypatch.setattr(loop, "STRIDE", 16)
    monkeypatch.setattr(static_cache, "_LONG", 16)
    monkeypatch.setattr(static_cache, "_PIECE", 8)
    return seen


@pytest.fixture
def tiny_config(tiny_config):
    def config(family, **changes):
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
        model = anymoe.patch(tiny(family, **WIDE | MODELS[family] | changes))
        return model.to("cuda" if torch.cuda.is_available() else "cpu")

    return build


def run(runner, prompt, count, **options):
    """The tokens, and the logits behind each."""
    seen = []
    torch.manual_seed(1)
    options |= {"logits_processor": [lambda ids, scores: seen.append(scores.clone()) or scores]}
    ids = torch.tensor([prompt], device="cuda" if torch.cuda.is_available() else "cpu")
    tokens = runner.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return tokens[0].tolist(), torch.cat(seen)


def assert_same(decoder, prompt, count, **options):
    (tokens, logits), (expected, exact) = (run(r, prompt, count, **options) for r in (decoder, decoder.model))
    torch.testing.assert_close(logits, exact, atol=1e-4, rtol=1e-4)
    assert tokens == expected
    return tokens


@pytest.mark.parametrize("family", MODELS)
def test_replays_match_transformers_past_windows_and_across_prompts(build, recordings, family, capsys):
    decoder = Decoder(build(family))
    assert_same(decoder, [5, 9, 33, 7, 21, 60], 10)
    assert_same(decoder, [8, 4], 9, **SAMPLE)  # on what the first has left in the caches
    assert (recordings, capsys.readouterr().err) == ([8, 16], "")


def test_the_comparison_would_see_a_frozen_count(build, recordings, monkeypatch):
    monkeypatch.setattr(static_cache._FixedLayer, "get_seq_length", lambda self: 5)
    with pytest.raises(AssertionError, match="not close"):
        assert_same(Decoder(build("qwen3_moe")), [5, 9, 33, 7, 21], 3)


def test_the_cache_grows_and_an_end_token_stops_the_stream(build, recordings):
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.tensor([-1]))

    decoder, prompt, streamed = Decoder(build("qwen3_moe")), list(range(3, 19)), Streamer()
    tokens = assert_same(decoder, prompt, 20, **SAMPLE)
    assert (recordings, list(decoder._steps)) == ([32, 48], [48])

    stop = tokens.index(tokens[20], 16) + 1
    assert run(decoder, prompt, 20, eos_token_id=tokens[20], streamer=streamed, **SAMPLE)[0] == tokens[:stop]
    assert [part.tolist() for part in streamed] == [[prompt], *([token] for token in tokens[16:stop]), [-1]]


@pytest.mark.parametrize("reason", ["needs the host", "several places", "takes no mask", "cannot hold"])
def test_where_a_graph_would_be_wrong_it_decodes_without_and_says_so_once(
    build, recordings, reason, capsys, monkeypatch
):
    model = build("qwen3_moe", **DYNAMIC_ROPE | {"max_position_embeddings": 6} if reason == "needs the host" else {})
    if reason == "several places":
        model.register_buffer("offloaded", torch.empty(1, device="meta"))
    elif reason == "takes no mask":
        monkeypatch.setitem(static_cache.ATTENTION_FUNCTIONS, "other", static_cache.ATTENTION_FUNCTIONS["sdpa"])
        model.config._attn_implementation = "other"
    elif reason == "cannot hold":
        monkeypatch.setattr(static_cache, "_GROWING", ())
    decoder = Decoder(model)
    for _ in range(2):
        assert_same(decoder, [5, 9, 33], 8)
    [line] = [line for line in capsys.readouterr().err.splitlines() if "CUDA graphs" in line]
    assert reason in line


def test_a_rope_factor_stretches_the_context(tiny_config):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e4}
    assert context_length(tiny_config("qwen3_moe", max_position_embeddings=40)) == 40
    assert context_length(tiny_config("qwen3_moe", max_position_embeddings=40, rope_parameters=yarn)) == 128


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "format"),
    [("qwen3_moe", None), ("qwen3_moe", "nvfp4"), ("gpt_oss", "mxfp4"), ("deepseek_v3", "fp8_block")],
)
def test_in_bf16_a_graph_gives_the_bits_of_its_step_run_eagerly(build, family, format, monkeypatch, capsys):
    model = build(family).bfloat16()
    monkeypatch.setattr(static_cache, "_LONG", 512)
    for module, layout in find_stacks(model).values() if format else []:
        for name, weight in zip((layout.first, "down_proj"), stacks_of(module, layout)[:2], strict=True):
            delattr(module, name)
            setattr(module, name, pack(weight, format))

    def answers():
        decoder = Decoder(model)  # 300 tokens outgrow the first cache
        return [run(decoder, [5, 9, 33], 30), run(decoder, [*range(3, 63)] * 4, 60, **SAMPLE)]

    replayed = answers()
    monkeypatch.setattr(loop, "record", lambda function, device, check: function)
    for (tokens, logits), (expected, exact) in zip(replayed, answers(), strict=True):
        torch.testing.assert_close(logits, exact, atol=0, rtol=0)
        assert tokens == expected
    assert "CUDA graphs" not in capsys.readouterr().err

    # Against transformers' attention on the same tokens. Rounding flips a near tie between experts here and there.
    tokens, logits = replayed[0]
    with torch.no_grad():
        whole = model(torch.tensor([tokens[:-1]], device="cuda")).logits[0, 2:].float()
    assert ((logits - whole).norm(dim=1) / whole.norm(dim=1)).median() < 0.05
