"""All that the routes know of an engine: token ids go in, and token ids with their log-probabilities come out."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from anymoe.models.generate.sampling import Sampling


class Constraint(Protocol):
    """A grammar, at some point in one answer."""

    def allowed(self) -> Tensor:
        """Which tokens may come next: bool [V], on the CPU. At least one may."""

    def advance(self, token: int) -> None: ...


@dataclass(frozen=True)
class Job:
    """One answer to make. Its tokens are in the vocabulary, and it fits the context."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0
    presence_penalty: float = 0
    ignore_eos: bool = False
    logprobs: int | None = None  # how many of the best tokens to report beside the chosen one. None reports nothing
    score_prompt: bool = False  # the stream starts with the prompt's tokens, from the second on
    constraint: Callable[[], Constraint] | None = None


@dataclass(frozen=True)
class Token:
    """Log-probabilities are the model's own, before any bias, penalty, grammar or temperature."""

    id: int
    logprob: float | None = None
    best: Sequence[tuple[int, float]] = ()


class Stream:
    """One job's tokens, with its end token. It is made and read on the event loop, and any thread fills it."""

    def __init__(self) -> None:
        self.cancelled = False
        self.cached_tokens = 0  # of the prompt, that the engine did not have to compute
        self._loop = asyncio.get_running_loop()
        self._items: asyncio.Queue[Token | Exception | None] = asyncio.Queue()

    def put(self, item: Token | Exception | None) -> None:
        """None ends the stream. An exception is raised to the reader; a `MemoryError` blames the job's size."""
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._items.put_nowait, item)

    def cancel(self) -> None:
        """The reader stops at once, and the engine at its next step."""
        self.cancelled = True
        self.put(None)

    async def __aiter__(self) -> AsyncIterator[Token]:
        while not self.cancelled and (item := await self._items.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item


class Busy(Exception):
    """The queue is full."""


class Engine(Protocol):
    """A job that fails or is cancelled ends no other."""

    ends: frozenset[int]  # the tokens that end an answer

    def submit(self, jobs: Sequence[Job]) -> list[Stream]:
        """Queue all of the jobs, or none and raise `Busy`. It never waits."""

    def close(self) -> None:
        """Cancel every job."""
