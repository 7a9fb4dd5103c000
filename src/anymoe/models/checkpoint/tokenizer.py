"""Judges a tokenizer's files. transformers parses them several times over, and meets their faults last."""

import itertools
import json
import operator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from anymoe.limits import (
    ADDED_TOKENS,
    FIELDS,
    TOKENIZER,
    TOKENS,
    count_values,
    read_bytes,
    read_json,
    values_in,
    without_gc,
)
from anymoe.models.checkpoint.folder import blaming

_VOCABULARIES = ("tokenizer.json", "vocab.json", "tekken.json")


@without_gc()
def check_tokenizer(files: dict[str, Path]) -> None:
    values = 0
    for path in files.values():
        data = read_bytes(path, TOKENIZER[0])
        values += count_values(data) if path.suffix == ".json" else data.count(b"\n")
        if values > TOKENIZER[1]:
            raise OSError(
                f"{path} brings the tokenizer to {values:,} values, but it must have at most {TOKENIZER[1]:,}"
            )
    for name, path in files.items():
        if name.endswith(".json"):
            content = read_json(path, TOKENIZER if name in _VOCABULARIES else (TOKENIZER[0], 8 * ADDED_TOKENS))
            if name == "tokenizer.json":
                with blaming(f"cannot make a tokenizer from {name} of {path.parent}"):
                    _check(content)


def _check(content: dict[str, Any]) -> None:
    if not isinstance(model := content.get("model"), dict):
        raise ValueError("it has no model object, but must have one")
    vocabulary: Any = model.get("vocab")
    merges, added = model.get("merges") or [], content.get("added_tokens") or []
    if len(vocabulary or ()) > TOKENS:
        raise ValueError(f"its vocab must have at most {TOKENS:,} tokens")
    if len(added) > ADDED_TOKENS or values_in(added) > 8 * ADDED_TOKENS:
        raise ValueError(f"it must add at most {ADDED_TOKENS:,} tokens")
    rest: dict[str, Any] = content | {"model": model | {"vocab": {}, "merges": []}, "added_tokens": []}
    if values_in(rest) > FIELDS:
        raise ValueError(f"it must have at most {FIELDS:,} values outside its tokens and merges")
    if isinstance(vocabulary, dict):
        if set(map(type, vocabulary.values())) - {int} or not all(0 <= n < 1 << 32 for n in vocabulary.values()):
            raise ValueError("its vocab must give each token a number from 0 to 2^32 - 1")
        _check_merges(merges, vocabulary, model.get("continuing_subword_prefix") or "")
    elif not all(type(token) is str and type(score) in (int, float) for token, score in vocabulary or [(None, None)]):
        raise ValueError("its vocab must be an object, or list each token with its score")
    else:  # Unigram's, which must hold the unknown token
        rest["model"] |= {"vocab": vocabulary[: (model.get("unk_id") or 0) + 1]}
    Tokenizer.from_str(json.dumps(rest | {"added_tokens": added}))


def _check_merges(merges: list[Any], vocabulary: dict[str, int], prefix: str) -> None:
    if merges and isinstance(merges[0], str):  # as older files have them
        merges = [merge.split(" ") for merge in merges if not merge.startswith("#version")]
    if set(map(len, merges)) - {2}:
        raise ValueError("each of its merges must have two tokens")
    firsts, seconds = (list(map(operator.itemgetter(place), merges)) for place in (0, 1))
    merged = map(operator.add, firsts, [second[len(prefix) :] for second in seconds] if prefix else seconds)
    for tokens in (firsts, seconds, merged):
        for token in itertools.filterfalse(vocabulary.__contains__, tokens):
            raise ValueError(f"its merges need the token {token!r:.100}, which its vocab lacks")
