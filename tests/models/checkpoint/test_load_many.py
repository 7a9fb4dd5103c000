"""Files with very many tensors or tokens are refused before the work that would take seconds."""

import json
import shutil

import pytest
from models.checkpoint.test_load_headers import INDEX
from models.makers import CONFIGS, edit_config, edit_weights, quantize, write
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, trainers

import anymoe
from anymoe.models.checkpoint import judge as judging
from anymoe.models.checkpoint import room, sample, tokenizer
from anymoe.models.checkpoint.weight import Entry

EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture
def sizes(monkeypatch):
    """How many tensors each judgement has looked at, where any number of them is many."""
    monkeypatch.setattr(sample, "MANY", 0)
    sizes, gather = [], judging.gather_weights
    monkeypatch.setattr(judging, "gather_weights", lambda *given: sizes.append(len(given[0])) or gather(*given))
    return sizes


def test_a_sample_of_the_experts_shows_a_fault_in_any(tiny, tmp_path, sizes):
    packed, _ = quantize(tiny("qwen3_moe", num_experts=16), tmp_path, "modelopt", "experts")
    tensors, weight = load_file(packed / "model.safetensors"), f"{EXPERTS}.7.up_proj.weight"
    anymoe.load(packed)
    assert sizes[0] < sizes[1] / 4
    for place, (changes, message) in enumerate(
        [
            ({f"{weight}_scale": None}, f"lacks {weight}_scale"),
            ({weight: tensors[weight][1:].clone()}, f"wrong shape: {weight}"),
            ({weight: tensors[weight].char()}, f"wrong type: {weight}"),
            ({key: None for key in tensors if f"{EXPERTS}.7." in key}, rf"lacks weights: {EXPERTS}\.7\."),
            ({k.replace(".7.", ".16."): v for k, v in tensors.items() if ".7." in k}, "have no place"),
            ({f"{EXPERTS}.{n}.junk.weight": tensors[weight].float() for n in range(16)}, "leaves out of the model"),
            ({"model.norm.weight": None}, "lacks weights: model.norm"),
        ]
    ):
        edit_weights(folder := shutil.copytree(packed, tmp_path / str(place)), changes)
        sizes.clear()
        with pytest.raises(ValueError, match=message):
            anymoe.load(folder)
        assert max(sizes) < len(tensors) / 3


def test_the_sample_stays_small_where_no_two_experts_are_alike():
    keys = [f"{EXPERTS}.{number}.up_proj.weight" for number in range(100)]
    taken = sample.take_sample({key: Entry(key, "U8", (size,), "", None) for size, key in enumerate(keys)})
    assert (list(taken.entries), taken.others) == (keys[:8], {"model.layers.0.mlp": list(range(8, 100))})


@pytest.mark.exhaustive
@pytest.mark.parametrize("maker", CONFIGS)
def test_no_sample_of_a_good_checkpoint_is_refused(tiny, tmp_path, sizes, maker):
    model = tiny("qwen3_moe", num_experts=5, hidden_size=128, moe_intermediate_size=128)
    for folder in quantize(model, tmp_path, maker, "experts"):
        anymoe.load(folder)
        assert sizes.pop() > sizes.pop()


def test_the_index_and_the_tensors_are_bounded_whatever_the_config_says(tiny, tmp_path, monkeypatch):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    write(tmp_path, load_file(tmp_path / "model.safetensors"), 2)
    with monkeypatch.context() as patch:
        patch.setattr(room, "TENSORS", 5)
        with pytest.raises(OSError, match=r"safetensors brings the tensors to .* at most 5"):
            anymoe.load(tmp_path, num_hidden_layers=1)
    (tmp_path / INDEX).write_text("{" + "," * 70_000)
    with pytest.raises(OSError, match=f"{INDEX} must be JSON of at most 66,... values"):
        anymoe.load(tmp_path)
    edit_config(tmp_path, num_experts=384, num_local_experts=384)
    with pytest.raises(OSError, match=f"{INDEX} must be JSON, but is damaged"):
        anymoe.load(tmp_path)


def trained(model, trainer):
    made = Tokenizer(model)
    made.train_from_iterator(["mixture", "mixes", "experts", "expertise"], trainer)
    return json.loads(made.to_str())


def judge(folder, content, **others):
    for name, file in ({"tokenizer": content} | others).items():
        (folder / f"{name}.json").write_text(json.dumps(file))
    tokenizer.check_tokenizer({path.name: path for path in sorted(folder.iterdir())})


def test_tokenizers_pass_as_their_library_writes_them(tmp_path):
    options = {"special_tokens": ["<s>", "?"], "show_progress": False}
    judge(tmp_path, trained(models.BPE(), trainers.BpeTrainer(continuing_subword_prefix="##", **options)))
    judge(tmp_path, trained(models.Unigram(), trainers.UnigramTrainer(unk_token="?", **options)))
    judge(tmp_path, trained(models.WordPiece(), trainers.WordPieceTrainer(**options)))
    older = trained(models.BPE(), trainers.BpeTrainer(**options))
    older["model"]["merges"] = ["#version: 0.2", *map(" ".join, older["model"]["merges"])]
    judge(tmp_path, older)


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ({"merges": [["m", "?"]]}, {}, r"need the token '\?'"),
        ({"merges": [["m", "m"]]}, {}, "need the token 'mm'"),
        ({"merges": ["m i x"]}, {}, "two tokens"),
        ({"vocab": {"m": -1}}, {}, "a number from 0"),
        ({"vocab": [["m", "i"]]}, {}, "with its score"),
        ({"vocab": dict.fromkeys(map(str, range(101)), 0)}, {}, "at most 100 tokens"),
        ({"type": "other"}, {}, ""),
        ({}, {"model": None}, "no model"),
        ({}, {"decoder": {"type": "other"}}, ""),
        ({}, {"added_tokens": [{}] * 11}, "add at most 10 tokens"),
        ({}, {"junk": [0] * 50_000}, "50,000 values"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_junk_tokenizer(tmp_path, monkeypatch, model, changes, message):
    monkeypatch.setattr(tokenizer, "TOKENS", 100)
    monkeypatch.setattr(tokenizer, "ADDED_TOKENS", 10)
    content = trained(models.BPE(), trainers.BpeTrainer(show_progress=False))
    with pytest.raises(ValueError, match=f"from tokenizer.json .*{message}"):
        judge(tmp_path, content | {"model": content["model"] | model} | changes)


def test_a_tokenizers_files_share_one_limit(tmp_path):
    with pytest.raises(OSError, match=r"vocab\.json brings the tokenizer to 3,000,0"):
        judge(tmp_path, {"": "," * 1_500_000}, vocab={"": "," * 1_500_000})
