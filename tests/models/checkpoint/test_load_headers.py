"""Files are judged from their headers, and those that users have saved in their own way open as clean ones do."""

import json
import shutil

import pytest
import torch
import transformers
from models.makers import SAMPLES, edit_config, edit_weights, write
from safetensors.torch import load_file, save_file

import anymoe
from anymoe import limits

TOKENS = torch.arange(3, 19).view(2, 8)
INDEX = "model.safetensors.index.json"
EXPERTS = "model.layers.0.mlp.experts"
either_way = pytest.mark.parametrize("quantize", [None, "nvfp4"])


@pytest.fixture
def save(tiny, tmp_path):
    def save(family="qwen3_moe", shards=1, **changes):
        tiny(family, **changes).save_pretrained(folder := tmp_path / "a model")
        write(folder, load_file(folder / "model.safetensors"), shards)
        return folder

    return save


@pytest.fixture
def refused(monkeypatch):
    """Asserts an error that names the file, and that comes before transformers is asked to load anything."""

    def refused(source, file, message, error=ValueError, **arguments):
        with monkeypatch.context() as patch:
            patch.setattr(transformers.PreTrainedModel, "from_pretrained", lambda *_, **__: pytest.fail("it loads"))
            with pytest.raises(error, match=message) as raised:
                anymoe.load(source, **arguments)
        assert file in str(raised.value)

    return refused


def cache(folder, root):
    """The folder as the hub's cache keeps it, and the arguments that read "owner/model" from there."""
    repository, commit = root / "models--owner--model", "a" * 40
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    shutil.copytree(folder, repository / "blobs")
    for file in folder.iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return snapshot, {"cache_dir": root, "local_files_only": True}


@pytest.mark.parametrize(
    "name", ["../x.safetensors", "a/../../x.safetensors", "absolute", "w.bin", "..\\x.safetensors"]
)
def test_an_index_or_a_config_names_only_safetensors_in_its_folder(save, refused, tmp_path, name):
    folder = save()
    tensors = load_file((folder / "model.safetensors").rename(tmp_path / "x.safetensors"))
    torch.save(tensors, folder / "w.bin")
    name = str(tmp_path / "x.safetensors") if name == "absolute" else name
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(tensors, name)}))
    message = "must name a .safetensors file within its own folder"
    refused(folder, INDEX, message, OSError)
    refused("owner/model", INDEX, message, OSError, **cache(folder, tmp_path / "cache")[1])
    edit_config(folder, transformers_weights="adapter_model.bin" if name == "w.bin" else name)
    refused(folder, "config.json", message, OSError)


@either_way
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_marks_line_ends_and_the_hubs_links_make_no_difference(save, tmp_path, encoding, quantize):
    folder = save(shards=2)
    (folder / "generation_config.json").write_text('{\n"eos_token_id": [5, 7]}')
    expected = anymoe.load(folder, quantize=quantize)(TOKENS).logits
    for file in folder.glob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), indent=1), encoding, newline="\r\n")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    snapshot, cached = cache(folder, tmp_path / "cache")
    for source, arguments in [(snapshot, {}), ("owner/model", cached), (tmp_path, {"subfolder": folder.name})]:
        model = anymoe.load(source, quantize=quantize, **arguments)
        assert model(TOKENS).logits.equal(expected)
        assert model.generation_config.eos_token_id == [5, 7]
        assert model.name_or_path == model.config.name_or_path == str(source)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_stale_shard_does_not_prevail_over_the_index(save, refused):
    folder = save(shards=2)
    first, second = sorted(folder.glob("*.safetensors"))
    key, value = load_file(first).popitem()
    save_file(load_file(second) | {key: value * 2}, second)
    refused(folder, second.name, f"holds a second {key}", OSError)


@either_way
@pytest.mark.parametrize(
    ("saved", "declared", "message"),
    [
        ({"num_hidden_layers": 3}, {"num_hidden_layers": 2}, r"leaves out of the model: model\.layers\.2\."),
        ({"attention_bias": True}, {"attention_bias": False}, r"leaves out of the model: .*k_proj\.bias"),
        ({}, {"num_hidden_layers": 2}, r"lacks weights: model\.layers\.1\."),
        ({}, {"vocab_size": 1 << 24}, r"lm_head\.weight is \[64, 32\] and must be \[16777216, 32\]"),
        ({"tie_word_embeddings": True}, {"tie_word_embeddings": False}, "lacks weights: lm_head"),
    ],
)
def test_weights_that_do_not_fit_the_config(save, refused, saved, declared, message, quantize):
    edit_config(folder := save(**saved), **declared)
    refused(folder, "config.json", message, quantize=quantize)


def test_experts_that_do_not_fit_the_config(save, refused):
    folder = save()
    tensors = {key: value for key, value in load_file(folder / "model.safetensors").items() if "experts.1." in key}
    edit_weights(folder, dict.fromkeys(tensors) | {key.replace(".1.", ".4."): v for key, v in tensors.items()})
    refused(folder, "model.safetensors", f"lacks weights: expert 1 of {EXPERTS}")
    edit_config(folder, moe_intermediate_size=1 << 24)
    refused(folder, "model.safetensors", r"down_proj is \[4, 32, 16\] and must be \[4, 32, 16777216\]")


def test_packed_and_pickled_files_are_held_to_the_config_too(save, refused, tmp_path):
    packed, pickled = shutil.copytree(SAMPLES / "fp8-block", tmp_path / "packed"), save()
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    for folder in (packed, pickled):
        edit_config(folder, vocab_size=1 << 24)
    refused(packed, "model.safetensors", "must be .16777216")
    refused(pickled, "pytorch_model.bin", "must be .16777216", use_safetensors=False)


@either_way
def test_layers_that_are_left_out_on_purpose(save, quantize):
    folder = save(num_hidden_layers=3)
    config = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=2)
    for arguments in ({"num_hidden_layers": 2}, {"config": config}):
        assert len(anymoe.load(folder, quantize=quantize, **arguments).model.layers) == 2
    edit_config(folder, num_hidden_layers=2, num_nextn_predict_layers=1)
    others = ("v_head.summary.weight", "mtp.layers.0.norm.weight", "model.layers.0.self_attn.rotary_emb.inv_freq")
    edit_weights(folder, {key: torch.ones(2) for key in others})
    assert len(anymoe.load(folder, quantize=quantize).model.layers) == 2
    edit_config(folder, num_hidden_layers=1)
    with pytest.raises(ValueError, match=r"leaves out of the model: model\.layers\.2\."):
        anymoe.load(folder, quantize=quantize)


def test_many_experts_of_two_sizes_are_compared_in_the_order_of_their_numbers(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}
    text = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "rope_parameters": rope}
    text |= {"moe_num_experts": 6, "moe_intermediate_size": [48, 16]}
    vision = {"hidden_size": 16, "num_heads": 2, "depth": 1, "patch_size": 2}
    config = transformers.Ernie4_5_VLMoeConfig(text_config=text, vision_config=vision)
    (saved := transformers.Ernie4_5_VLMoeForConditionalGeneration(config)).save_pretrained(tmp_path)
    torch.testing.assert_close(anymoe.load(tmp_path).state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts_per_tok": 0}, "num_experts_per_tok is 0, but must be from 1"),
        ({"num_experts_per_tok": 5}, "num_experts_per_tok is 5, but must be from 1"),
        ({"topk_group": 0}, "topk_group is 0"),
        ({"n_group": 3}, "n_group is 3"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 0}, "zero"),
        ({"vocab_size": 10**9}, "vocab_size is 1000000000, but must be at most"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers is 1000000, but must be at most 512"),
        ({"vision_config": {"depth": 10**6}}, "depth is 1000000"),
        ({"num_labels": 10**9}, "num_labels is 1000000000"),
        ({"kv_lora_rank": 10**30}, "cannot be built"),
        ({"architectures": [5]}, ""),
        ({"model_type": None}, "transformers refuses"),
        ({"quantization_config": 5}, ""),
        ({"quantization_config": {"quant_method": "compressed-tensors", "config_groups": [1]}}, ""),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_senseless_config(tiny_config, refused, tmp_path, changes, message):
    tiny_config("deepseek_v3").save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    refused(tmp_path, "config.json", message or ".")


@pytest.mark.parametrize(("limit", "message"), [("MODULES", "over 5 modules"), ("COMPUTED", "inv_freq and its like")])
def test_a_model_that_is_too_large_by_any_key(save, refused, monkeypatch, limit, message):
    monkeypatch.setattr(f"anymoe.models.checkpoint.config.{limit}", 5)
    refused(save(), "config.json", message)


@pytest.mark.parametrize(
    "name", ["config.json", INDEX, "generation_config.json", "hf_quant_config.json", "adapter_config.json"]
)
def test_damaged_json(save, refused, name):
    file = save(shards=2) / name
    for text, message in [
        ("[" * 40_000 + "]" * 40_000, "at most 32 deep"),
        ('{"a":' * 33 + "1" + "}" * 33, "at most 32 deep"),
        ("[" + "1," * 1_000_000 + "1]", r"at most [\d,]+ values"),
        ("[]", "no JSON object"),
        ("", "damaged or incomplete"),
    ]:
        file.write_text(text)
        refused(file.parent, name, message, OSError)
    with file.open("wb") as sparse:
        sparse.truncate(limits.INDEX[0] + 1)
    refused(file.parent, name, "must have at most .* MiB", OSError)


def test_text_that_is_not_ascii_has_a_lower_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "WIDE", 16)
    (file := tmp_path / "long.json").write_text('{"a": "sixteen letters."}')
    assert limits.read_json(file) == {"a": "sixteen letters."}
    for text, encoding in (('{"a": "sixteen letters\U0001f600"}', "utf-8"), ('{"a": "eight"}', "utf-16-le")):
        file.write_text(text, encoding)
        with pytest.raises(OSError, match=r"long\.json has .* unless it is ASCII"):
            limits.read_json(file)


def test_files_that_would_take_long_to_judge(save, refused, tmp_path):
    folder = save(shards=2)
    config = json.loads((folder / "config.json").read_text())
    for name, content, message in [
        (INDEX, {"metadata": {}, "weight_map": {n: f"{n}.safetensors" for n in range(10_001)}}, "at most 10,000"),
        ("generation_config.json", {"more": [0] * 50_000}, "50,000 values"),
        ("config.json", config | {"more": [[0]] * 25_000}, "50,000 values"),
    ]:
        (folder / name).write_text(json.dumps(content))
        refused(folder, name, message, OSError)
    (file := tmp_path / "long.json").write_text(json.dumps({"quantization_config": {"ignore": [""] * 60_000}}))
    assert len(limits.read_model_config(file)["quantization_config"]["ignore"]) == 60_000
    file.write_text("{" + '"":0,' * limits.KEYS + '"":0}')
    with pytest.raises(OSError, match="1,000,000 keys"):
        limits.read_json(file, limits.TOKENIZER)


@pytest.mark.parametrize(
    ("names", "count", "note", "message"),
    [
        ("junk.{}.{}", 6_000, 0, "tensors to 18,0"),
        ("layers.{}.experts.{}.w", 6_000, 0, "tensors to 18,0"),
        ("junk.{}.{}", 1, 3 << 20, "headers to 9,4"),
    ],
)
def test_the_first_file_past_the_models_needs_is_the_last_one_opened(save, refused, names, count, note, message):
    folder = save(shards=2)
    index = json.loads((folder / INDEX).read_text())
    for n in range(4):
        header = {names.format(n, i): {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]} for i in range(count)}
        data = json.dumps(header).encode() + b" " * note
        (folder / f"more{n}.safetensors").write_bytes(len(data).to_bytes(8, "little") + data if n < 3 else b"damaged")
        index["weight_map"][names.format(n, 0)] = f"more{n}.safetensors"
    (folder / INDEX).write_text(json.dumps(index))
    refused(folder, "more2.safetensors", message, OSError)


def test_an_index_or_settings_of_the_wrong_form(save, refused):
    folder = save(shards=2)
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    for index in ({}, {"weight_map": places}, *({"metadata": {}, "weight_map": bad} for bad in ({}, [1], {"a": []}))):
        (folder / INDEX).write_text(json.dumps(index))
        refused(folder, INDEX, "damaged", OSError)
    (folder / "generation_config.json").write_text('{"max_new_tokens": "many"}')
    refused(folder, "generation_config.json", "transformers refuses")


def test_a_header_that_is_too_long_or_lists_nothing(save, refused):
    file = save() / "model.safetensors"
    header = b"{}".ljust(limits.HEADER_BYTES + 8)
    file.write_bytes(len(header).to_bytes(8, "little") + header)
    refused(file.parent, file.name, "at most 4,194,304", OSError)
    save_file({"large": torch.empty(80 << 20, dtype=torch.uint8)}, file, {"note": " " * limits.HEADER_BYTES})
    assert limits.open_safetensors(file).keys() == ["large"]  # as a quantized model in one file needs
    save_file({}, file)
    refused(file.parent, file.name, "holds no tensors", OSError)
