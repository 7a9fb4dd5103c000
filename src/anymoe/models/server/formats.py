"""How each family writes its tool calls. One description serves to read a call, and to force one."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class CallFormat:
    """A block of calls is: open, head, NAME, middle, ARGUMENTS, tail, close."""

    open: str
    head: str
    middle: str
    tail: str
    close: str  # if empty, the block runs to the end of the answer
    kind: Literal["json", "named", "gemma"] = "named"  # "json": the block is one JSON value, with its keys in any order
    joint: str | None = None  # what is `between` calls that share a block
    parameter: tuple[str, str, str] | None = None  # around each KEY and VALUE, where the arguments are not JSON
    other_opens: tuple[str, ...] = ()  # plain text, which a message can hold where `open` is a special token

    @property
    def between(self) -> str:
        """From one call's arguments to the next one's name."""
        return self.joint or self.tail + self.close + "\n" + self.open + self.head

    def write(self, calls: list[Call]) -> str:
        """For a format whose arguments are JSON."""
        written = self.between.join(call.name + self.middle + call.arguments for call in calls)
        return (*self.other_opens, self.open)[0] + self.head + written + self.tail + self.close

    def read(self, block: str, functions: dict[str, Any], forced: bool) -> list[Call] | None:
        """The calls between open and close, or None if that is anything but well-formed calls."""
        try:
            return (_read_json(block) if self.kind == "json" else self._read(block, functions, forced)) or None
        except (ValueError, RecursionError):
            return None

    def _read(self, block: str, functions: dict[str, Any], forced: bool) -> list[Call]:
        calls, at = [], 0
        while block[at:].strip():
            start = _expect(rf"{_loose(self.head)}([\w.:/-]++){_loose(self.middle)}", block, at)
            if self.parameter:
                arguments, at = self._read_parameters(block, start.end(), functions.get(start[1], {}), forced)
            else:
                if self.kind == "gemma":
                    block = block[: start.end()] + _GEMMA.sub(_quote, block[start.end() :])
                arguments, at = _DECODER.raw_decode(block, start.end())
            calls.append(_call(start[1], arguments))
            at = _expect(_loose(self.tail), block, at).end()
        return calls

    def _read_parameters(self, block: str, at: int, schema: Any, forced: bool) -> tuple[dict[str, Any], int]:
        assert self.parameter is not None
        before, between, after = self.parameter
        # The line breaks next to a value are the format's, and any other space is the value's.
        inside, end = (re.escape(mark).replace("\\\n", "\n?") for mark in (between, after.rstrip("\n")))
        inside = inside.replace(STRING, "(?P<string>true|false)")
        follows = rf"(?={_loose(before)}|{_loose(self.tail)}(?:\Z|{_loose(self.head) if self.joint else '(?!)'}))"
        pattern = re.compile(rf"{_loose(before)}(?P<key>[^<>\n]+?){inside}(?P<value>.*?){end}{follows}", re.DOTALL)
        arguments, properties = {}, schema.get("properties")
        while found := pattern.match(block, at):
            key, value, at = found["key"], found["value"], found.end()
            own = properties.get(key) if isinstance(properties, dict) else None
            if string := found.groupdict().get("string"):
                arguments[key] = value if string == "true" else _DECODER.decode(value)
            elif forced:
                arguments[key] = value if is_free_text(own) else _DECODER.decode(value)
            else:
                arguments[key] = _typed(value, _types(own, schema, set()))
        return arguments, at


STRING = "IS_STRING"  # stands for true or false
_JSON_CALL = ('{"name": "', '", "arguments": ')
_QWEN = CallFormat("<tool_call>", "\n" + _JSON_CALL[0], _JSON_CALL[1], "}\n", "</tool_call>", "json")
_QWEN_CODER = replace(
    _QWEN,
    head="\n<function=",
    middle=">\n",
    tail="</function>\n",
    kind="named",
    parameter=("<parameter=", ">\n", "\n</parameter>\n"),
)
_GLM = [
    CallFormat("<tool_call>", "", gap, "", "</tool_call>", parameter=("<arg_key>", between, f"</arg_value>{gap}"))
    for gap, between in (("\n", "</arg_key>\n<arg_value>"), ("", "</arg_key><arg_value>"))
]
_GEMMA_4 = CallFormat("<|tool_call>", "call:", "", "", "<tool_call|>", "gemma")
GRANITE_3 = CallFormat(
    "<|tool_call|>", "[" + _JSON_CALL[0], _JSON_CALL[1], "}]", "", "json", "}, " + _JSON_CALL[0], None, ("<tool_call>",)
)
HARMONY = CallFormat("", "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "", "")


def _deepseek(head: str, middle: str, tail: str, gap: str) -> CallFormat:
    def mark(words: str) -> str:
        return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"

    head, tail = mark("tool call begin") + head.format(mark("tool sep")), tail + mark("tool call end")
    middle = middle.format(mark("tool sep"))
    return CallFormat(mark("tool calls begin"), head, middle, tail, mark("tool calls end"), joint=tail + gap + head)


def _dsml(block: str, gap: str) -> CallFormat:
    tag = "\uff5cDSML\uff5c" + gap
    head, tail = f'<{tag}invoke name="', f"</{tag}invoke>\n"
    parameter = (f'<{tag}parameter name="', f'" string="{STRING}">', f"</{tag}parameter>\n")
    return CallFormat(f"<{tag}{block}>", "\n" + head, '">\n', tail, f"</{tag}{block}>", "named", tail + head, parameter)


DEEPSEEK_3 = _deepseek("function{}", "\n```json\n", "\n```", "\n")
FORMATS = [_QWEN, _QWEN_CODER, *_GLM, _GEMMA_4, DEEPSEEK_3, _deepseek("", "{}", "", "")]
FORMATS += [_dsml("function_calls", ""), _dsml("tool_calls", ""), _dsml("calls", " ")]

_DECODER = json.JSONDecoder(strict=False)  # which takes a line break in a string
_GEMMA = re.compile(r'<\|"\|>(.*?)<\|"\|>|"(?:\\.|[^"\\])*"|(?<=[{,])\s*([^\s:,{}\[\]"<]+)(?=\s*:)', re.DOTALL)
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as some templates write them
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def is_free_text(schema: Any) -> bool:
    """In a forced call such a parameter is bare text. Any other is JSON, which a grammar can hold to its schema."""
    notes = {"type", "title", "description", "default", "examples"}
    return isinstance(schema, dict) and schema.get("type") == "string" and schema.keys() <= notes


def _loose(mark: str) -> str:
    return r"\s*+".join(["", *map(re.escape, mark.split()), ""])


def _expect(pattern: str, text: str, at: int) -> re.Match[str]:
    if not (found := re.compile(pattern).match(text, at)):
        raise ValueError("not a call")
    return found


def _quote(found: re.Match[str]) -> str:
    return json.dumps(found[found.lastindex]) if found.lastindex else found[0]


def _call(name: Any, arguments: Any) -> Call:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("not a call")
    return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def read_call(name: Any, arguments: Any) -> Call:
    """The arguments are an object, or the JSON text of one."""
    return _call(name, _DECODER.decode(arguments) if isinstance(arguments, str) else arguments)


def _read_json(block: str) -> list[Call]:
    value = _DECODER.decode(block)
    calls = value if isinstance(value, list) else [value]
    if not all(isinstance(call, dict) and ("arguments" in call or call.keys() == {"name"}) for call in calls):
        raise ValueError("not a call")
    return [read_call(call.get("name"), call.get("arguments", {})) for call in calls]


def _types(schema: Any, root: Any, seen: set[str]) -> set[str]:
    """The JSON types that a schema names."""
    if not isinstance(schema, dict):
        return set()
    if isinstance(path := schema.get("$ref"), str) and path not in seen:
        seen.add(path)
        schema = root
        for key in path.split("/")[1:]:
            schema = schema.get(key) if isinstance(schema, dict) else None
        return _types(schema, root, seen)

    def listed(key: str) -> list[Any]:
        return value if isinstance(value := schema.get(key, []), list) else [value]

    types = {*map(str, listed("type")), *(_TYPES.get(type(value), "null") for value in listed("enum"))}
    return types.union(*(_types(part, root, seen) for key in ("anyOf", "oneOf", "allOf") for part in listed(key)))


def _typed(text: str, types: set[str]) -> Any:
    """A bare value stays text unless it is JSON of another type that its schema allows."""
    try:
        value = _DECODER.decode(_PYTHON.get(text.strip(), text))
    except ValueError:
        return text
    kind = _TYPES.get(type(value), "null")
    if "string" in types:
        return value if kind != "string" and (kind in types or (kind == "integer" and "number" in types)) else text
    return value if types else text
