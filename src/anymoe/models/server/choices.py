"""Reads one job's tokens as one of a reply's choices: in pieces, which a stream sends and a whole reply joins."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field

from anymoe.models.generate.job import Job, Token
from anymoe.models.generate.text import Detokenizer, Stops, Vocabulary
from anymoe.models.server.engine import Stream
from anymoe.models.server.formats import Call
from anymoe.models.server.parsers import Part
from anymoe.models.server.prepare import Order
from anymoe.models.server.requests import Chat, Completion

_BEFORE = 8  # tokens of a prompt, which decide how its continuation is spelled
_HELD = 32  # tokens that are sent as one, when they have piled up


@dataclass
class Piece:
    index: int
    content: str = ""
    reasoning: str = ""
    calls: list[tuple[int, str, Call]] = field(default_factory=list)  # each with its index and id
    tokens: list[tuple[Token, int]] = field(default_factory=list)  # each with the offset of its text
    finish: str | None = None


def join(pieces: list[Piece]) -> Piece:
    return Piece(
        pieces[0].index,
        "".join(piece.content for piece in pieces),
        "".join(piece.reasoning for piece in pieces),
        [call for piece in pieces for call in piece.calls],
        [token for piece in pieces for token in piece.tokens],
        pieces[-1].finish,
    )


class Choice:
    def __init__(self, order: Order, index: int, stream: Stream, vocabulary: Vocabulary, ends: frozenset[int]) -> None:
        self.job: Job = order.jobs[index]
        self.stream, self.count = stream, 0  # of the answer's tokens
        self._request, self._index, self._vocabulary = order.request, index, vocabulary
        self._parser, self._stops = order.parser(), Stops(order.request.stop)
        self._ends = frozenset() if self.job.ignore_eos else ends
        self._one_call = isinstance(order.request, Chat) and not order.request.parallel_tool_calls
        self._calls = self._offset = 0

    async def pieces(self) -> AsyncIterator[Piece]:
        request, tokens, ended = self._request, aiter(self.stream), False
        before = self.job.prompt[-_BEFORE:] if isinstance(request, Completion) else []
        text = Detokenizer(self._vocabulary, [id for id in before if id not in self._vocabulary.special])
        if isinstance(request, Completion) and request.echo:
            scores = [await anext(tokens, None) for _ in self.job.prompt[1:]] if self.job.score_prompt else []
            yield await asyncio.to_thread(self._echo, request, [token for token in scores if token])
        async for token in tokens:
            self.count += 1
            scored = [] if self.job.logprobs is None else [(token, self._offset)]
            if ended := token.id in self._ends:
                # Clients that score a prompt take the last token for the one that they asked for, and drop it.
                yield Piece(self._index, tokens=scored if isinstance(request, Completion) else [])
                break
            special = self._vocabulary.special.get(token.id)
            new = special or text.add(token.id)
            self._offset += 0 if special else len(new)
            piece = self._piece(self._parser.add(new, bool(special)))
            piece.tokens = scored
            yield piece
            done = self._parser.done and not self.job.ignore_eos
            if ended := self._stops.found or done or (self._one_call and self._calls > 0):
                break
        self.stream.cancel()
        piece = self._piece([*self._parser.add(text.finish(), False), *self._parser.finish(cut=not ended)])
        piece.content += self._stops.add("", last=True)
        piece.finish = "length" if not ended and not self._stops.found else "tool_calls" if self._calls else "stop"
        yield piece

    def _piece(self, parts: Iterable[Part]) -> Piece:
        piece = Piece(self._index)
        for part in parts:
            if self._stops.found or (self._one_call and self._calls):
                break
            if isinstance(part, Call):
                piece.calls.append((self._calls, f"call_{uuid.uuid4().hex[:24]}", part))
                self._calls += 1
            elif part[0] == "content":
                piece.content += self._stops.add(part[1])
            else:
                piece.reasoning += part[1]
        return piece

    def _echo(self, request: Completion, scores: list[Token]) -> Piece:
        prompt = request.prompt[self._index // request.n]
        piece = Piece(self._index, prompt if isinstance(prompt, str) else self._vocabulary.decode(prompt))
        text, offset = Detokenizer(self._vocabulary), 0
        for token in [Token(self.job.prompt[0]), *scores] if self.job.score_prompt else []:
            piece.tokens.append((token, offset))
            special = self._vocabulary.special.get(token.id)
            if special is None or piece.content.startswith(special, offset):  # else the tokenizer has added it
                offset += len(text.add(token.id))
        self._offset = len(piece.content)
        return piece


async def interleave(choices: list[Choice]) -> AsyncIterator[Piece]:
    """The pieces of all choices, as they come. If one fails or the reader leaves, all are cancelled."""
    queue: asyncio.Queue[Piece | Exception] = asyncio.Queue(1)

    async def pump(choice: Choice) -> None:
        held: list[Piece] = []
        try:
            async for piece in choice.pieces():
                held.append(piece)
                if piece.finish or not choice.stream.items or len(held) == _HELD:
                    await queue.put(join(held))
                    held = []
        except Exception as error:
            if held:
                await queue.put(join(held))
            await queue.put(error)

    tasks, left = [asyncio.create_task(pump(choice)) for choice in choices], len(choices)
    try:
        while left:
            if isinstance(piece := await queue.get(), Exception):
                raise piece
            left -= piece.finish is not None
            if piece != Piece(piece.index):
                yield piece
    finally:
        for choice, task in zip(choices, tasks, strict=True):
            choice.stream.cancel()
            task.cancel()
