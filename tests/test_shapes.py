import dataclasses
import json

import pytest
import transformers

from anymoe.activation import find_activation
from anymoe.shapes import PRESETS, find_shape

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
