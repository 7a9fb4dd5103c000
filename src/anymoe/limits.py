"""Bounds on the files that we read, far above any real model's. A file is held to them before it costs memory."""

import contextlib
import gc
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

MIB = 1 << 20
SETTINGS = (32 * MIB, 500_000)  # the most bytes and values in a config
INDEX = (96 * MIB, 1_000_000)
TOKENIZER = (64 * MIB, 3_000_000)  # the bytes of each file, and the values of all
TOKENS, ADDED_TOKENS = 1 << 19, 1 << 17
WIDE = 48 * MIB  # of any JSON file that is not ASCII: one emoji makes Python keep four bytes for every character
DEPTH, KEYS = 32, 1_000_000  # in any JSON file
FIELDS = 50_000  # values that transformers copies over and over: a config's, apart from its list of quantized layers
FILES, TENSORS = 10_000, 1_000_000  # of a checkpoint
HEADER_BYTES, HEADER_SHARE = 4 * MIB, 16  # a safetensors file's header may be this long, or this part of the file
# All of a checkpoint's files may hold so many tensors for each weight of the model and so many more, and their headers
# HEADER_BYTES and so many bytes for each of those.
PER_WEIGHT, SPARE_TENSORS, PER_TENSOR = 8, 1 << 14, 256

# By the keys that families use for them. transformers builds lists of these lengths as it reads a config.
_MOST = {
    re.compile(r"layers$|^n_layer$|^depths?$"): 1 << 9,
    re.compile(r"(experts|heads|^num_labels)$"): 1 << 14,
    re.compile(r"(hidden|intermediate|latent|^vocab)_size$|head_dim$|^d_model$"): 1 << 24,
}
_POSITIVE = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
_DAMAGED = "is a damaged or incomplete file, or not a safetensors file"


def read_bytes(path: Path, most: int) -> bytes:
    if path.exists() and not path.is_file():  # a pipe or a device has no size, and may have no end
        raise OSError(f"{path} is not a regular file, but must be one")
    if (size := path.stat().st_size) > most:
        raise OSError(f"{path} has {size:,} bytes, but must have at most {most // MIB} MiB")
    return path.read_bytes()


@contextlib.contextmanager
def without_gc() -> Iterator[None]:
    """Where millions of objects are made, collections would take most of the time, and find nothing."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


def count_values(data: bytes) -> int:
    """Of JSON that is not yet parsed."""
    return sum(map(data.count, b",[{"))


def values_in(content: Any) -> int:
    """Of parsed JSON."""
    count, level = 0, [content]
    while level := gc.get_referents(*level):
        count += len(level)
    return count


@without_gc()
def read_json(path: Path, limits: tuple[int, int] = SETTINGS) -> dict[str, Any]:
    """The file's object. It may be in UTF-8, 16 or 32, with or without a byte order mark."""
    data, nesting = read_bytes(path, limits[0]), f"{path} must be JSON that nests at most {DEPTH} deep"
    if len(data) > WIDE and not (data.isascii() and json.detect_encoding(data) == "utf-8"):
        raise OSError(f"{path} has {len(data):,} bytes, but must have at most {WIDE // MIB} MiB unless it is ASCII")
    if (values := count_values(data)) > limits[1]:
        raise OSError(f"{path} must be JSON of at most {limits[1]:,} values")
    if values > KEYS and data.count(b":") > KEYS:
        raise OSError(f"{path} must be JSON of at most {KEYS:,} keys")
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        del data
        content = json.loads(text)
    except RecursionError:
        raise OSError(nesting) from None
    except ValueError as error:
        raise OSError(f"{path} must be JSON, but is damaged or incomplete: {error}") from None
    if not isinstance(content, dict):
        raise OSError(f"{path} must be JSON with an object, but holds no JSON object")
    level: list[Any] = [content]
    for _ in range(DEPTH):
        level = gc.get_referents(*level)  # what the lists and objects hold, ten times as fast as a loop
    if not {dict, list}.isdisjoint(map(type, level)):
        raise OSError(nesting)
    return content


def read_model_config(path: Path) -> dict[str, Any]:
    """A config.json whose sizes, and those of the configs within it, can be a model's."""
    config = read_json(path)
    level: list[Any] = [config]
    fields = 0
    while level and fields <= FIELDS:
        inner = (x if type(x) is list else [v for k, v in x.items() if k != "quantization_config"] for x in level)
        fields += len(values := [value for each in inner for value in each])
        level = [value for value in values if type(value) in (dict, list)]
    if fields > FIELDS:
        raise OSError(f"{path} must have at most {FIELDS:,} values outside its quantization_config")
    for key, value in _integers(config):
        for pattern, most in _MOST.items():
            if value > most and pattern.search(key):
                raise ValueError(f"{path}: {key} is {value}, but must be at most {most:,}")
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    for key in _POSITIVE:
        if type(text.get(key)) is int and text[key] < 1:
            raise ValueError(f"{path}: {key} is {text[key]}, but must be a positive integer")
    return config


def _integers(config: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """With their keys. Some families give a list, with a size for each layer."""
    for key, value in config.items():
        for item in value if type(value) is list else [value]:
            if type(item) is dict:
                yield from _integers(item)
            elif type(item) is int:
                yield key, item


def header_size(path: str | os.PathLike[str]) -> int:
    """Of a safetensors file."""
    with open(path, "rb") as file:
        size, most = int.from_bytes(file.read(8), "little"), max(HEADER_BYTES, os.path.getsize(path) // HEADER_SHARE)
    if size > most:
        raise OSError(f"{path} {_DAMAGED}: its header claims {size:,} bytes, but must have at most {most:,}")
    return size


def open_safetensors(path: str | os.PathLike[str]) -> Any:
    """Reads the header alone, and sees that the file holds just the bytes that it describes."""
    header_size(path)
    try:
        return safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise OSError(f"{path} {_DAMAGED}: {error}") from error
