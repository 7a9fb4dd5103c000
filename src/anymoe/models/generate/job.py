"""What a runner is asked and what it gives: token ids go in, and token ids with their log-probabilities come out."""

import itertools
import random
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """None leaves a setting to the model's generation config."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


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
    score_prompt: bool = False  # the answer starts with the prompt's tokens, from the second on
    constraint: Callable[[], Constraint] | None = None


class Token(NamedTuple):
    """Log-probabilities are the model's own, before any bias, penalty, grammar or temperature."""

    id: int
    logprob: float | None = None
    best: Sequence[tuple[int, float]] = ()


_numbers = itertools.count()


class Answer:
    """A job's progress. Another thread may set `cancelled`, and the runner does all the rest."""

    def __init__(self, job: Job) -> None:
        self.job, self.number = job, next(_numbers)
        self.tokens = list(job.prompt)
        self.longest = len(job.prompt) + job.max_tokens
        self.seed = random.Random(None if job.seed is None else str(job.seed)).getrandbits(62)
        self.cached_tokens = 0  # of the prompt, that did not have to be computed
        self.constraint: Constraint | None = None
        self.cancelled = self.over = False

    def end(self, error: Exception | None = None) -> "Event":
        self.over = True
        return self, error

    def fail(self, error: Exception) -> "Event":
        """With a new error, since that one would keep its frames' tensors. A `MemoryError` blames the job's size."""
        if isinstance(error, torch.OutOfMemoryError):
            size = len(self.job.prompt)
            return self.end(MemoryError(f"the GPU has too little memory for a prompt of {size} tokens and its answer"))
        traceback.print_exception(error)
        return self.end(RuntimeError(str(error)))


Event = tuple[Answer, Token | Exception | None]  # the last of an answer's is None or an error. Its end token comes too


class Runner(Protocol):
    """Makes answers, a step at a time. One that fails or is cancelled ends no other."""

    graphs: bool

    @property
    def busy(self) -> bool: ...

    def add(self, answer: Answer) -> None: ...

    def step(self) -> list[Event]: ...

    def close(self) -> None:
        """Free the graphs. NCCL cannot shut down while a graph holds its kernels."""
