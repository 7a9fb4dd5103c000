"""Writes replies and errors in OpenAI's forms."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from starlette.exceptions import HTTPException

from anymoe.models.generate.source import TooLong
from anymoe.models.generate.text import Vocabulary
from anymoe.models.server.choices import Choice, Piece, interleave, join
from anymoe.models.server.engine import Busy
from anymoe.models.server.requests import Chat, Completion


class Reply:
    def __init__(self, request: Chat | Completion, choices: list[Choice], model: str, vocabulary: Vocabulary) -> None:
        self._request, self._choices, self._spell = request, choices, vocabulary.spell
        self._chat = isinstance(request, Chat)
        kind = "chat.completion" + ".chunk" * request.stream if self._chat else "text_completion"
        id = f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": id, "object": kind, "created": int(time.time()), "model": model}

    async def whole(self) -> str:
        pieces: list[list[Piece]] = [[] for _ in self._choices]
        async for piece in interleave(self._choices):
            pieces[piece.index].append(piece)

        def write() -> str:
            choices = [self._choice(join(own)) for own in pieces]
            return json.dumps(self._head | {"choices": choices, "usage": self._usage()})

        return await asyncio.to_thread(write)

    async def events(self) -> AsyncIterator[str]:
        apart, left = self._request.stream_options.get("include_usage"), len(self._choices)
        try:
            for index in range(left if self._chat else 0):
                first = {"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
                yield _event(self._head | {"choices": [first]})
            async for piece in interleave(self._choices):
                left -= piece.finish is not None
                choice = await asyncio.to_thread(self._choice, piece) if len(piece.tokens) > 32 else self._choice(piece)
                yield _event(self._head | {"choices": [choice], "usage": None if left or apart else self._usage()})
            if apart:
                yield _event(self._head | {"choices": [], "usage": self._usage()})
        except Exception as error:
            yield _event(describe(error)[1])
        yield "data: [DONE]\n\n"

    def _choice(self, piece: Piece) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": piece.index, "finish_reason": piece.finish, "logprobs": None}
        if self._choices[piece.index].job.logprobs is not None:
            choice["logprobs"] = self._chat_logprobs(piece) if self._chat else self._text_logprobs(piece)
        if not self._chat:
            return choice | {"text": piece.content}
        stream = self._request.stream
        calls = [
            {"id": id, "type": "function", "function": call._asdict()} | ({"index": index} if stream else {})
            for index, id, call in piece.calls
        ]
        fields = {"content": piece.content, "reasoning_content": piece.reasoning, "tool_calls": calls}
        fields = {name: value for name, value in fields.items() if value}
        if stream:
            return choice | {"delta": fields}
        return choice | {"message": {"role": "assistant", "content": None if calls else ""} | fields}

    def _chat_logprobs(self, piece: Piece) -> dict[str, Any]:
        def entry(id: int, logprob: float | None) -> dict[str, Any]:
            name, data = self._spell(id)
            return {"token": name, "logprob": logprob, "bytes": list(data)}

        return {
            "content": [
                entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.best]}
                for token, _ in piece.tokens
            ]
        }

    def _text_logprobs(self, piece: Piece) -> dict[str, Any]:
        best: list[dict[str, float] | None] = []
        for token, _ in piece.tokens:
            named: dict[str, float] = {}
            for id, logprob in [] if token.logprob is None else [*token.best, (token.id, token.logprob)]:
                named.setdefault(self._spell(id)[0], logprob)  # of two with one name, the better
            best.append(named or None)
        return {
            "tokens": [self._spell(token.id)[0] for token, _ in piece.tokens],
            "token_logprobs": [token.logprob for token, _ in piece.tokens],
            "top_logprobs": best,
            "text_offset": [offset for _, offset in piece.tokens],
        }

    def _usage(self) -> dict[str, Any]:
        firsts = self._choices[:: self._request.n]  # a prompt counts once
        prompt, answers = (
            sum(len(choice.job.prompt) for choice in firsts),
            sum(choice.count for choice in self._choices),
        )
        usage = {"prompt_tokens": prompt, "completion_tokens": answers, "total_tokens": prompt + answers}
        return usage | {
            "prompt_tokens_details": {"cached_tokens": sum(one.stream.answer.cached_tokens for one in firsts)}
        }


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """An error's status and body."""
    status, message, code = 500, str(error), None
    if isinstance(error, HTTPException):
        status, message, code = error.status_code, error.detail, getattr(error, "code", None)
    elif isinstance(error, Busy):
        status, code = 429, "rate_limit_exceeded"
    elif isinstance(error, ValueError | MemoryError):
        status, code = 400, "context_length_exceeded" if isinstance(error, TooLong) else None
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return status, {"error": {"message": message[:1000], "type": kind, "param": None, "code": code}}


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
