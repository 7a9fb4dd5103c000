import dataclasses
import json

import pytest
import transformers

from anymoe.activation import Activation, find_activation
from anymoe.shapes import PRESETS, Shape, find_shape

DEFAULT_ROUTING = {"score": "softmax", "renormalize": False, "scale": 1.0, "group_score": "top2"}


def spelled_out(shape):
    return dataclasses.replace(
        shape, activation=find_activation(shape.activation), routing=DEFAULT_ROUTING | shape.routing
    )


@pytest.mark.parametrize(
    ("preset", "family", "changes"),
    [
        ("deepseek-v3", "deepseek_v3", {}),
        ("qwen3-30b", "qwen3_moe", {"norm_topk_prob": True}),
        ("mixtral", "mixtral", {}),
        ("gpt-oss-120b", "gpt_oss", {}),
        ("olmoe", "olmoe", {"intermediate_size": 1024}),
        ("llama4-maverick", "llama4", {"text_config": {"num_local_experts": 128}}),
    ],
)
def test_a_folder_gives_its_presets_shape(tmp_path, preset, family, changes):
    transformers.AutoConfig.for_model(family, **changes).save_pretrained(tmp_path)
    assert spelled_out(find_shape(tmp_path)) == spelled_out(find_shape(preset)) == spelled_out(PRESETS[preset])


SIZES = {"num_experts": 4, "num_experts_per_tok": 2, "hidden_size": 8, "intermediate_size": 8}
SIGMOID = {"score": "sigmoid", "renormalize": True, "scale": 1.0}


def test_minimax_m3_as_it_is_published_and_as_transformers_saves_it(tmp_path):
    text = SIZES | {"hidden_act": "swigluoai", "swiglu_alpha": 1.5, "swiglu_limit": 6.0, "scoring_func": "sigmoid"}
    text |= {"num_local_experts": 4, "routed_scaling_factor": 1.0}
    expected = Shape(8, 8, 4, 2, Activation(limit=6, alpha=1.5, up_offset=1), selection_bias=True, routing=SIGMOID)
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text}))
    assert find_shape(tmp_path) == expected
    transformers.AutoConfig.for_model("minimax_m3_vl", text_config=text).save_pretrained(tmp_path)
    assert find_shape(tmp_path) == expected


def test_kimis_keys(tmp_path):
    text = {"hidden_size": 7168, "routed_expert_hidden_size": 3584, "moe_intermediate_size": 3072, "hidden_act": "situ"}
    text |= {"num_experts": 896, "num_experts_per_token": 16, "num_expert_group": 8, "topk_group": 4}
    text |= {"moe_router_activation_func": "sigmoid", "moe_renormalize": False}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text}))
    routing = SIGMOID | {"renormalize": False, "groups": 8, "top_groups": 4, "group_score": "top2"}
    assert find_shape(tmp_path) == Shape(3584, 3072, 896, 16, Activation(), selection_bias=True, routing=routing)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "No such file"),
        ("{", "Expecting"),
        ("[]", "no JSON object"),
        (json.dumps({"hidden_size": 8}), "n_routed_experts"),
        (json.dumps(SIZES | {"hidden_size": "8"}), "hidden_size is '8'"),
        (json.dumps(SIZES | {"num_experts_per_tok": 5}), "5 of 4 experts"),
        (json.dumps(SIZES | {"hidden_size": 10**9}), "hidden_size is 1000000000, but must be at most"),
        (json.dumps(SIZES | {"num_experts": 10**9}), "num_experts is 1000000000, but must be at most"),
        (json.dumps(SIZES | {"n_group": 2, "topk_group": 0}), "topk_group is 0"),
        (json.dumps(SIZES | {"n_group": 3, "topk_group": 1}), "1 of 3 equal groups of 4"),
        (json.dumps(SIZES | {"routed_scaling_factor": 10**400}), "too large"),
        (json.dumps(SIZES | {"text_config": [1]}), "list"),
        ("[" * 100_000, "at most 32 deep"),
        (json.dumps(SIZES | {"hidden_act": "mish"}), "'mish'"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_folder(tmp_path, text, words):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=rf"config\.json.*{words}"):
        find_shape(tmp_path)
