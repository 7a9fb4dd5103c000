"""What a model's chat template says of it: how it reasons, how it calls tools, and how it takes past turns."""

import functools
import json
from contextlib import suppress
from typing import Any

from anymoe.models.generate.encoder import Encoder
from anymoe.models.server.formats import DEEPSEEK_3, FORMATS, GRANITE_3, HARMONY, Call, CallFormat, read_call
from anymoe.models.server.parsers import Declared, Harmony, Parser, Tagged

_THOUGHTS = [("<think>", "</think>"), ("<|channel>thought", "<channel|>")]
_NAME, _NOTE, _VALUE = "sample_function", "sample_description", "sample_value"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Text"}}, "required": ["key"]}


class Dialect:
    """Learnt by rendering a sample call, since models of one architecture come with any family's template."""

    def __init__(self, encoder: Encoder) -> None:
        self._tokenizer = encoder.tokenizer
        template, added = str(encoder.tokenizer.chat_template), encoder.tokenizer.get_added_vocab()
        self.thought = next((marks for marks in _THOUGHTS if marks[1] in template or marks[1] in added), None)
        sample = _sample(encoder)
        self._shows_tools, self._shows_calls = _NOTE in sample, _VALUE in sample
        self.calls = _find_format(sample, template)
        self._declared = self.calls is None and getattr(encoder.tokenizer, "response_template", None) is not None
        self.reads_calls = self.calls is not None or self._declared
        if self.calls is HARMONY:
            self.thought = ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")

    def turns(self, turns: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The messages as this template takes them."""
        for turn in turns:
            if self.calls is HARMONY and (thought := turn.get("reasoning_content")):
                turn["thinking"] = thought
                if "tool_calls" in turn and turn["content"]:  # it has one place for the two
                    turn |= {"thinking": f"{thought}\n{turn['content']}", "content": ""}
            if self.calls and not self._shows_calls and "tool_calls" in turn:  # or a result would answer nothing
                turn["content"] += self.calls.write([read_call(**call["function"]) for call in turn.pop("tool_calls")])
        if tools and self.calls and not self._shows_tools:  # DeepSeek's leave that to the system's turn
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            call = self.calls.write([Call("NAME", "ARGUMENTS_AS_JSON")])
            note = f"You can call these functions:\n{listed}\n\nTo call one, write exactly:\n{call}"
            if turns[0]["role"] == "system":
                return [turns[0] | {"content": f"{turns[0]['content']}\n\n{note}"}, *turns[1:]]
            return [{"role": "system", "content": note}, *turns]
        return turns

    def parser(self, prompt: str, tools: list[dict[str, Any]], forced: bool) -> Parser:
        if self.calls is HARMONY:
            return Harmony(bool(tools))
        if self._declared:
            return Declared(self._tokenizer, prompt, tools or None)
        schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
        read = functools.partial(self.calls.read, functions=schemas, forced=forced) if self.calls and tools else None
        return Tagged(prompt, self.thought, self.calls, read)


def _sample(encoder: Encoder) -> str:
    call = {"id": "123456789", "type": "function", "function": {"name": _NAME, "arguments": {"key": _VALUE}}}
    turns: list[dict[str, Any]] = [{"role": "user", "content": "Hello"}]
    turns += [{"role": "assistant", "content": "", "tool_calls": [call]}]
    turns += [{"role": "tool", "content": "Done", "tool_call_id": call["id"], "name": _NAME}]
    tool = {"type": "function", "function": {"name": _NAME, "description": _NOTE, "parameters": _PARAMETERS}}
    with suppress(ValueError):
        return encoder.render(turns, [tool], {})
    return ""


def _find_format(sample: str, template: str) -> CallFormat | None:
    if "<|start|>assistant" in sample and "<|channel|>" in sample:
        return HARMONY
    for squeeze in (str, lambda text: "".join(text.split())):
        for form in FORMATS:
            start = form.open + form.head + _NAME + form.middle + (form.parameter or "{")[0]
            if squeeze(start) in squeeze(sample):
                return form
    # These two have templates that know of calls, but show none.
    unshown = [form for form in (GRANITE_3, DEEPSEEK_3) if form.open in template and _VALUE not in sample]
    return unshown[0] if unshown else None
