"""Holds an answer to a JSON schema or to a tool call, by llguidance. The reasoning before it stays free."""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

import llguidance
import llguidance.hf
import torch
from torch import Tensor

from anymoe.models.generate.job import Constraint
from anymoe.models.server.dialect import Dialect
from anymoe.models.server.formats import HARMONY, STRING, CallFormat, is_free_text

# With free spacing, a model can write spaces for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, ends: frozenset[int]) -> None:
        self._tokenizer, self._size, self._ends = tokenizer, max(vocabulary, len(tokenizer)), sorted(ends)

    @functools.cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        if not self._ends:
            raise ValueError("the model has no end token, but needs one to follow a grammar")
        try:
            return llguidance.hf.from_tokenizer(self._tokenizer, self._size, self._ends)
        except ValueError as error:
            raise ValueError(f"the model's tokenizer cannot follow a grammar: {error}") from error

    @functools.cached_property
    def _special(self) -> dict[str, int]:
        """The tokens that no text in a grammar matches, and that it must name by number."""
        return {text: id for text, id in self._tokenizer.get_added_vocab().items() if self._tokens.is_special_token(id)}

    def json(self, schema: dict[str, Any]) -> Callable[[], Constraint]:
        rules = _Rules({})
        return self._compile(rules, rules.json(schema))

    def answer(
        self, dialect: Dialect, prompt: str, schema: dict[str, Any] | None, functions: list[Any], parallel: bool
    ) -> Callable[[], Constraint]:
        """An assistant's turn that is JSON of this schema, or calls of these functions."""
        rules, harmony = _Rules(self._special), dialect.calls is HARMONY
        choices = [] if schema is None else [rules.text("<|channel|>final<|message|>" * harmony) + rules.json(schema)]
        if functions and dialect.calls:
            choices.append(rules.calls(dialect.calls, functions, parallel and not harmony))
        start, gap = "", "" if harmony else r" /\n{1,2}/? "
        if dialect.thought:
            begin, end = dialect.thought
            if prompt.rstrip().endswith(begin):
                start = rules.until(end) + gap
            elif not prompt.rstrip().endswith(end) or harmony:
                start = f"{gap}({rules.text(begin)}{rules.until(end)}{gap})?"
        return self._compile(rules, f"{start} ({' | '.join(choices)})")

    def _compile(self, rules: "_Rules", start: str) -> Callable[[], Constraint]:
        grammar = llguidance.LLMatcher.grammar_from_lark("\n".join([f"start: {start}", *rules.lines]))
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._tokens, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise ValueError(f"the schema cannot be enforced: {matcher.get_error()}")
        return lambda: _Matcher(matcher.deep_copy())


class _Matcher:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def allowed(self) -> Tensor:
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8) > 0
        if self._matcher.is_error() or not allowed.any():
            raise RuntimeError(f"the answer cannot follow its schema: {self._matcher.get_error()}")
        return allowed

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


class _Rules:
    """Writes a grammar in llguidance's Lark. Each method gives an expression, and adds the rules that it needs."""

    def __init__(self, special: dict[str, int]) -> None:
        self._special = special
        self.lines: list[str] = []

    def _rule(self, body: str, options: str = "") -> str:
        self.lines.append(f"rule{len(self.lines)}{options}: {body}")
        return f" rule{len(self.lines) - 1} "

    def _split(self, text: str) -> list[str]:
        """Plain text and special tokens by turns."""
        marks = sorted((mark for mark in self._special if mark in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, marks))})", text) if marks else [text]

    def text(self, text: str) -> str:
        pieces = enumerate(self._split(text))
        return "".join(f" <[{self._special[piece]}]> " if i % 2 else _quoted(piece) for i, piece in pieces)

    def until(self, end: str) -> str:
        """Any text, and then this."""
        plain, *rest = self._split(end)
        self.lines.append(f"{(name := f'TEXT{len(self.lines)}')}: /(?s:.*)/ {_quoted(plain)}")
        return self._rule(name, "" if rest else "[lazy]") + self.text("".join(rest))

    def json(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': _SPACING})}")

    def calls(self, form: CallFormat, functions: list[dict[str, Any]], parallel: bool) -> str:
        choices = []
        for function in functions:
            if not re.fullmatch(r"[\w.:/-]+", name := function["name"]):
                raise ValueError(f"a function is named {name!r}, but must be named with letters, digits and _.:/-")
            schema = {"type": "object"} | (function.get("parameters") or _NO_ARGUMENTS)
            arguments = self._parameters(form.parameter, schema) if form.parameter else self.json(schema)
            choices.append(self.text(name + form.middle) + arguments)
        call = self._rule(" | ".join(choices))
        more = f"({self.text(form.between)}{call})*" if parallel else ""
        return self.text(form.open + form.head) + call + more + self.text(form.tail + form.close)

    def _parameters(self, marks: tuple[str, str, str], schema: dict[str, Any]) -> str:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        plain = isinstance(properties, dict) and isinstance(required, list)
        plain = plain and not schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"}
        # Each value's schema stands alone, with only the definitions to refer to.
        plain = plain and not re.search(r'"\$ref": "(?!#/\$defs/|#/definitions/)', json.dumps(schema))
        if not plain or not {*map(str, required)} <= properties.keys() or re.search("[<>\n]", "".join(properties)):
            raise ValueError("the schema cannot be enforced: this model's calls need parameters that list properties")
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        (before, between, after), parts = marks, []
        for key, own in properties.items():
            part = self.text(before + key + between.replace(STRING, json.dumps(is_free_text(own))))
            if is_free_text(own):
                part += self.until(after)
            else:
                part += self.json(shared | own if isinstance(own, dict) else own) + self.text(after)
            parts.append(part if key in required else f" ({part})? ")
        return "".join(parts)


def _quoted(text: str) -> str:
    return f" {json.dumps(text, ensure_ascii=False)} " if text else ""
