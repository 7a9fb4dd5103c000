"""Turns a text or a conversation into tokens. Only the chat template can write the tokens that mark turns."""

import json
import re
import secrets
from collections.abc import Callable
from typing import Any

from jinja2 import TemplateError

from anymoe.models.generate.source import TooLong

_CHUNK = 1 << 15  # characters
_SEAM = 16  # more tokens than a cut between two chunks adds
_INSIDE_A_TURN = re.compile("think|tool|arg_")


class Encoder:
    """Threads may share one."""

    def __init__(self, tokenizer: Any, context: int | None) -> None:
        self.tokenizer, self.context = tokenizer, context
        added = [token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self.special = {token.content for token in added if token.special}
        # Some families do not call their markers special, as DeepSeek does not its roles.
        template = str(tokenizer.chat_template)
        self.markers = self.special | {token.content for token in added if token.content in template}
        self._starts = {marker[:end] for marker in self.markers for end in range(1, len(marker))}
        self._longest = max(map(len, self._starts), default=0)
        self._newline = self._encode("\n")  # a first call changes the tokenizer's settings, which threads must not

    def text(self, text: str) -> list[int]:
        """Whoever writes a whole prompt writes its special tokens too."""
        self._check_length(text)
        return self.tokenizer(text, verbose=False)["input_ids"]

    def chat(
        self, messages: list[dict[str, Any]], tools: Any = None, variables: dict[str, Any] | None = None
    ) -> tuple[list[int], str]:
        """The tokens of the prompt for the assistant's next turn, and its text.

        Where a message spells a marker, the prompt is cut inside it and the pieces are encoded apart.
        """
        text = self.render(messages, tools, variables or {})
        self._check_length(text)
        strict = [marker for marker in self.markers if marker in text and len(marker) > 1]
        # An assistant's turn may hold its reasoning and calls, and a system's may show how to write them.
        loose = [marker for marker in strict if marker in self.special or not _INSIDE_A_TURN.search(marker)]
        cut = str(secrets.randbits(96) | 1 << 96)  # no filter of a template changes digits

        def guard(value: Any, markers: list[str]) -> Any:
            return _map_strings(value, lambda string: self._cut(string, markers, cut))

        turns = [guard(turn, loose if turn["role"] in ("system", "assistant") else strict) for turn in messages]
        first, *rest = self.render(turns, guard(tools, strict), guard(variables or {}, strict)).split(cut)
        ids, known = self._encode(first), {piece: self._continue(piece) for piece in set(rest)}
        return ids + [token for piece in rest for token in known[piece]], text

    def render(self, messages: list[dict[str, Any]], tools: Any, variables: dict[str, Any]) -> str:
        options = {"tools": tools, "add_generation_prompt": True, "tokenize": False} | variables
        try:
            try:
                return self.tokenizer.apply_chat_template(messages, **options)
            except TypeError:  # DeepSeek's templates take a call's arguments as text
                return self.tokenizer.apply_chat_template([*map(_with_text_arguments, messages)], **options)
        except (TemplateError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ValueError(f"the model's chat template refuses this conversation: {error}") from error

    def _cut(self, text: str, markers: list[str], cut: str) -> str:
        for marker in markers:
            while marker in text:  # again if it overlaps itself
                text = text.replace(marker, marker[0] + cut + marker[1:])
        body = text.rstrip()
        if any(body[-length:] in self._starts for length in range(1, min(len(body), self._longest) + 1)):
            return body + cut + text[len(body) :]  # the next message could complete it
        return text

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _continue(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts at the start of a text."""
        ids, known = self._encode("\n" + text), len(self._newline)
        return ids[known:] if ids[:known] == self._newline else self._encode(text)

    def _check_length(self, text: str) -> None:
        """A token costs hundreds of bytes while it is encoded, so a long text is first counted in chunks."""
        if self.context is None or len(text) <= _CHUNK:
            return
        count = 0
        for start in range(0, len(text), _CHUNK):
            count += len(self._encode(text[start : start + _CHUNK])) - _SEAM
            if count > self.context:
                raise TooLong(
                    f"the prompt has over {count} tokens, but must be under the model's context of {self.context}"
                )


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _with_text_arguments(message: dict[str, Any]) -> dict[str, Any]:
    calls = []
    for call in message.get("tool_calls", []):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message
