"""Parts an answer, as it comes, into reasoning, content and tool calls. What is not a well-formed call stays text."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

from anymoe.models.generate.text import undecided
from anymoe.models.server.formats import Call, CallFormat, read_call

Part = tuple[Literal["reasoning_content", "content"], str] | Call
_TRIES = 8  # closing marks in one call's arguments


class Parser:
    """This one takes all but the special tokens as content."""

    done = False  # the model has ended its turn, though not with an end token

    def add(self, text: str, special: bool) -> Iterator[Part]:
        if not special:
            yield "content", text

    def finish(self, cut: bool) -> Iterator[Part]:
        """What is still held at the end, which is `cut` if it is not the model's own."""
        yield from ()


class Tagged(Parser):
    """Reasoning between two marks at the start, and then content with blocks of calls in it.

    Only the line breaks that templates put next to these marks are dropped.
    """

    def __init__(
        self,
        prompt: str,
        thought: tuple[str, str] | None,
        calls: CallFormat | None,
        read: Callable[[str], list[Call] | None] | None,
    ) -> None:
        """Calls are looked for only if there is a way to `read` them."""
        self._thought, self._format, self._read = thought or ("", ""), calls, read
        opens = (calls.open, *calls.other_opens) if calls else ()
        self._opens = [gap + mark for mark in opens for gap in ("\n\n", "\n", "")] if read else []
        self._marks = "".join((*self._thought, *opens, calls.close if calls else ""))
        self._held, self._breaks, self._called = "", 0, False
        self._state = self._content
        if thought and prompt.rstrip().endswith(thought[0]):
            self._state, self._breaks = self._reasoning, int(prompt.endswith(thought[0]))
        elif thought and prompt.rstrip().endswith(thought[1]):
            self._breaks = 2 * prompt.endswith(thought[1])
        elif thought:
            self._state = self._start

    def add(self, text: str, special: bool) -> Iterator[Part]:
        if not special or text in self._marks or self._state == self._call:
            self._held += text
            yield from self._run(last=False)

    def finish(self, cut: bool) -> Iterator[Part]:
        yield from self._run(last=True)

    def _run(self, last: bool) -> Iterator[Part]:
        state = None
        while state != self._state:
            while self._breaks and self._held:
                self._breaks = self._breaks - 1 if (drop := self._held[0] == "\n") else 0
                self._held = self._held[drop:]
            state = self._state
            yield from state(last)

    def _take(self, count: int, skip: int = 0) -> str:
        text, self._held = self._held[:count], self._held[count + skip :]
        return text

    def _find(self, marks: list[str], last: bool) -> tuple[int, str]:
        """Where the first mark is. With none, how much of the text is sure to come before any."""
        found = [(self._held.index(mark), mark) for mark in marks if mark in self._held]
        return min(found, default=(len(self._held) if last else undecided(self._held, marks), ""))

    def _start(self, last: bool) -> Iterator[Part]:
        text, mark = self._held.lstrip(), self._thought[0]
        if text.startswith(mark):
            self._held, self._breaks, self._state = text[len(mark) :], 1, self._reasoning
        elif last or not mark.startswith(text):
            self._state = self._content
        yield from ()

    def _reasoning(self, last: bool) -> Iterator[Part]:
        end, mark = self._find(["\n" + self._thought[1], self._thought[1]], last)
        yield "reasoning_content", self._take(end, len(mark))
        if mark:
            self._breaks, self._state = 2, self._content

    def _content(self, last: bool) -> Iterator[Part]:
        end, mark = self._find(self._opens, last)
        if self._called and not self._held[:end].strip():  # the space after a call is content only if text follows
            self._take(end if mark or last else 0)
        else:
            self._called = False
            yield "content", self._take(end)
        if mark:
            self._open, self._state = mark, self._call

    def _call(self, last: bool) -> Iterator[Part]:
        assert self._format is not None
        assert self._read is not None
        block, close = self._held[len(self._open) :], self._format.close
        ends = [found.start() for found in re.finditer(re.escape(close), block)] if close else [len(block)] * last
        for end in ends[:_TRIES]:
            if calls := self._read(block[:end]):
                self._held, self._called, self._state = block[end + len(close) :], True, self._content
                yield from calls
                return
        starts = "[{" if self._format.kind == "json" else self._format.head.lstrip()[:1]
        if last or len(ends) >= _TRIES or (starts and block.lstrip()[:1] not in starts):
            self._called, self._state = False, self._content
            yield "content", self._take(len(self._open))


class Harmony(Parser):
    """gpt-oss writes messages, each with a header that names its channel and perhaps a function."""

    def __init__(self, tools: bool) -> None:
        self._tools, self._header, self._held = tools, "", ""
        self._field: Any = None  # while the header lasts
        self._begun: set[str] = set()

    def add(self, text: str, special: bool) -> Iterator[Part]:
        if special and text in ("<|end|>", "<|call|>", "<|return|>"):
            yield from self.finish(cut=False)
            self.done = text != "<|end|>"
        elif self._field is None:
            self._header += text
            if special and text == "<|message|>":
                channel = "reasoning_content" if "<|channel|>analysis" in self._header else "content"
                self._field = "call" if self._tools and self._function() else channel
                self._held = "\n" * (self._field in self._begun)  # between two messages of one channel
        elif self._field == "call":
            self._held += "" if special else text
        elif text and not special:
            yield self._field, self._held + text
            self._held = ""
            self._begun.add(self._field)

    def finish(self, cut: bool) -> Iterator[Part]:
        if self._field == "call":
            try:
                yield read_call(self._function(), self._held.strip() or ("" if cut else "{}"))
            except (ValueError, RecursionError):
                yield "content", self._held
        elif self._field is None and not self._header.startswith(("<|", " to=")):  # it wrote no header
            yield "content", self._header
        self._field, self._header, self._held = None, "", ""

    def _function(self) -> str | None:
        found = re.search(r"to=functions\.([^\s<]+)", self._header)
        return found[1] if found else None


class Declared(Parser):
    """Any other family whose tokenizer has a response template, by transformers' parser.

    That parser raises at a malformed call and cannot go on, so the call and all after it are then content.
    """

    def __init__(self, tokenizer: Any, prompt: str, tools: Any) -> None:
        self._parser, self._tools = tokenizer.get_response_parser(prefix=prompt, tools=tools), tools
        self._held = ""  # what the parser has taken and the client has not had
        self._special: set[str] = set()

    def add(self, text: str, special: bool) -> Iterator[Part]:
        if self._parser is None:
            yield from super().add(text, special)
        else:
            self._held += text
            self._special |= {text} if special else set()
            yield from self._parts(lambda: self._parser.feed(text), cut=False)

    def finish(self, cut: bool) -> Iterator[Part]:
        if self._parser is not None:
            yield from self._parts(lambda: self._parser.finalize()[1], cut)

    def _parts(self, events: Callable[[], Any], cut: bool) -> Iterator[Part]:
        try:
            for event in events():
                if event["field"] != "tool_calls" and event["type"] == "region_chunk":
                    self._held, text = self._held.partition(event["text"])[2], event["text"]
                    for token in self._special:
                        text = text.replace(token, "")
                    yield "content" if event["field"] == "content" else "reasoning_content", text
                elif event["field"] == "tool_calls" and event["type"] == "region_close":
                    if cut or not self._tools:
                        raise ValueError("not a call")
                    calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                    yield from [read_call(call["function"]["name"], call["function"]["arguments"]) for call in calls]
                    self._held = ""
        except (ValueError, LookupError, TypeError, RecursionError):
            self._parser = None
            yield "content", self._held
