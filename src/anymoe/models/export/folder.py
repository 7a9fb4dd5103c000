"""The folder that an export makes, and all in it but the weights."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from anymoe.models.checkpoint.folder import Folder
from anymoe.models.lora.folder import CONFIG
from anymoe.parallel.staging import STAGE, staged

_TOKENIZER = ["tokenizer*", "*.model", "*.tiktoken", "vocab*", "merges.txt", "tekken.json", "special_tokens_map.json"]
_TOKENIZER += ["added_tokens.json", "chat_template*", "additional_chat_templates/*"]
_SETTINGS = ["generation_config.json", "*processor_config.json"]
_OTHERS = ["*.py", "LICENSE*", "NOTICE*"]
_OUTDATED = ("quantization_config", "compression_config", "expert_dtype", "transformers_weights", "torch_dtype")


def check_free(out: Path, overwrite: bool) -> None:
    if os.path.lexists(out) and not out.is_dir():
        raise NotADirectoryError(f"{out} is not a folder, but must be one or not exist")
    if out.is_dir() and not overwrite and any(path.name != STAGE for path in out.iterdir()):
        raise FileExistsError(f"{out} is not empty: choose another folder, or replace its model with --overwrite")
    if (out / CONFIG).exists():
        raise FileExistsError(f"{out} holds {CONFIG}, but must not: loaders would add its adapters to the export")


@contextlib.contextmanager
def whole_folder(out: Path, overwrite: bool) -> Iterator[Path]:
    """A folder to write to. A new `out` appears only when it is complete; an old one changes only then."""
    if out.is_dir():
        with staged(out, outdated=_TOKENIZER + _SETTINGS) as stage:
            yield stage
            check_free(out, overwrite)
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.unfinished-", dir=out.parent) as temporary:
        with whole_folder(_made(Path(temporary, "model")), overwrite) as stage:
            yield stage
        try:
            os.rename(Path(temporary, "model"), out)  # which replaces no folder that holds anything
        except OSError as error:
            raise OSError(f"{out} was made by something else during the export, and is left as it is") from error


def _made(folder: Path) -> Path:
    folder.mkdir()
    return folder


def _files(root: Path, patterns: list[str]) -> dict[Path, Path]:
    return {path.relative_to(root): path for pattern in patterns for path in root.glob(pattern) if path.is_file()}


def _root(folder: Folder, patterns: list[str]) -> Path:
    if folder.local:
        return Path(folder.source)
    revision = folder.hub_arguments.get("revision")
    return Path(snapshot_download(folder.source, revision=revision, allow_patterns=patterns))


def copy_companions(model: Folder, adapters: list[Folder], stage: Path) -> bool:
    """Returns whether there is a tokenizer. One that was saved with the adapters is the one they were trained with."""
    root = _root(model, _TOKENIZER + _SETTINGS + _OTHERS)
    tuned = [_root(folder, _TOKENIZER) for folder in adapters if folder.find("tokenizer_config.json")]
    tokenizer = _files([root, *tuned][-1], _TOKENIZER)
    for name, path in (_files(root, _SETTINGS + _OTHERS) | tokenizer).items():
        (stage / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, stage / name)
        if name.suffix == ".json":  # the engines read only plain UTF-8
            content = path.read_bytes()
            if (encoding := json.detect_encoding(content)) != "utf-8":
                (stage / name).write_text(content.decode(encoding), "utf-8")
    return bool(tokenizer)


def write_config(stage: Path, saved: dict[str, Any], dtype: torch.dtype, quantization: Any, untie: bool) -> None:
    """The model's own config, in its own words: an engine may not know those that transformers would write."""
    config = _edited(saved, untie)
    name = str(dtype).removeprefix("torch.")
    config |= {"dtype": name} | ({"torch_dtype": name} if "torch_dtype" in saved else {})
    if untie:
        config["tie_word_embeddings"] = False
    if quantization:
        config["quantization_config"] = quantization
    (stage / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")


def _edited(config: dict[str, Any], untie: bool) -> dict[str, Any]:
    edited = {key: value for key, value in config.items() if key not in _OUTDATED}
    if untie and "tie_word_embeddings" in edited:
        edited["tie_word_embeddings"] = False
    if isinstance(text := edited.get("text_config"), dict):
        edited["text_config"] = _edited(text, untie)
    return edited
