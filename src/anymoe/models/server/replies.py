"""Finishes transformers' replies as OpenAI's clients expect them: without the stop string, and streams with [DONE]."""

import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

_ERROR = 'data: {"error": '


def find_stop(text: str, stops: list[str]) -> int | None:
    return min((text.index(stop) for stop in stops if stop in text), default=None)


def finish_reply(body: bytes, stops: list[str]) -> dict[str, Any]:
    reply = json.loads(body)
    choice = reply["choices"][0]
    if (end := find_stop(choice["message"].get("content") or "", stops)) is not None:
        choice["message"]["content"], choice["finish_reason"] = choice["message"]["content"][:end], "stop"
    return reply


async def finish_stream(chunks: AsyncIterator[str], stops: list[str]) -> AsyncIterator[str]:
    """Each chunk holds whole events. Text that may yet prove to be the start of a stop string is held back."""
    held, stopped, doubtful = "", False, max(map(len, stops), default=1) - 1
    async for chunk in chunks:
        events, _, error = chunk.partition(_ERROR)
        for line in filter(None, events.split("\n\n")):
            if stops:
                event = json.loads(line.removeprefix("data: "))
                for choice in event["choices"]:
                    text = "" if stopped else held + choice["delta"].get("content", "")
                    if (end := find_stop(text, stops)) is not None:
                        stopped = True
                    elif not choice.get("finish_reason"):
                        end = max(0, len(text) - doubtful)
                    choice["delta"]["content"], held = text[:end], text[end:]
                    if stopped and choice.get("finish_reason"):
                        choice["finish_reason"] = "stop"
                line = f"data: {json.dumps(event)}"
            yield f"{line}\n\n"
        if error:
            yield _error_event(error.rstrip().removesuffix("}"))
    yield "data: [DONE]\n\n"


def _error_event(quoted: str) -> str:
    """transformers sends a bare string, which clients do not show, and which 5.17 does not escape."""
    message = quoted.strip('"')
    with suppress(ValueError):
        message = json.loads(quoted)
    return f"data: {json.dumps({'error': {'message': message, 'type': 'server_error'}})}\n\n"
