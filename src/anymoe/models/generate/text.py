"""From tokens to text, a token at a time."""

import functools
import re
from collections.abc import Sequence
from typing import Any

_UNFINISHED = "\ufffd"
# A byte-level vocabulary writes a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.special = {id: token.content for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.spell = functools.cache(self._spell)
        self._before = tokenizer.encode("a", add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def _spell(self, id: int) -> tuple[str, bytes]:
        """A token's name and its bytes, in the middle of a text. A part of a character is named as OpenAI names it."""
        text = self.decode([*self._before, id])[len(self.decode(self._before)) :]
        if _UNFINISHED not in text or _UNFINISHED in (piece := self.tokenizer.convert_ids_to_tokens(id)):
            return text, text.encode()
        if byte := re.fullmatch("<0x(..)>", piece):
            data = bytes.fromhex(byte[1])
        else:
            data = bytes(map(_BYTES.__getitem__, piece)) if {*piece} <= _BYTES.keys() else text.encode()
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data


class Detokenizer:
    """A token's text depends on the one before it, and a character can take several."""

    def __init__(self, vocabulary: Vocabulary, before: Sequence[int] = ()) -> None:
        self._decode, self._ids = vocabulary.decode, list(before)
        self._old, self._given = len(before), len(self._decode(self._ids).rstrip(_UNFINISHED))

    def add(self, id: int) -> str:
        self._ids.append(id)
        text = self._decode(self._ids)
        whole = text.rstrip(_UNFINISHED)
        new, self._given = whole[self._given :], max(self._given, len(whole))
        if new and whole == text:
            self._ids = self._ids[self._old :]
            self._old, self._given = len(self._ids), len(self._decode(self._ids))
        return new

    def finish(self) -> str:
        return self._decode(self._ids)[self._given :]


def undecided(text: str, marks: Sequence[str]) -> int:
    """Where the end of the text starts that may yet become one of the marks."""
    starts = range(max(0, len(text) - max(map(len, marks), default=0)), len(text))
    return next((start for start in starts if any(mark.startswith(text[start:]) for mark in marks)), len(text))


class Stops:
    """Passes text on up to the first stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self.found = stops, "", False

    def add(self, text: str, last: bool = False) -> str:
        if self.found:
            return ""
        text = self._held + text
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.found = True
            return text[: min(found)]
        end = len(text) if last else undecided(text, self._stops)
        self._held = text[end:]
        return text[:end]
