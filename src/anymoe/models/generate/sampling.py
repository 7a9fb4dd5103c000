"""Chooses the next token of several answers at once, each by its own settings."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from anymoe.models.generate.job import Answer, Event, Sampling, Token
from anymoe.models.generate.transfer import staged, start_fetch, upload
from anymoe.operands import Steering
from anymoe.ops.sample import Settings, sample

_COLDEST = 1e-5  # dividing by less can overflow the logits, and chooses the best token anyway
_ROWS = 256  # of a prompt's logits, in fp32 at once


class Draw(NamedTuple):
    tokens: Tensor  # on the device, and all in the vocabulary
    collect: Callable[[], list[Event]]  # waits for them, adds each to its answer, and ends those that are complete


class Sampler:
    """At most `slots` answers at a time.

    Args:
        group: ranks that hold the same answers. All take the tokens that the first one chooses.
    """

    def __init__(self, defaults: Any, slots: int, group: dist.ProcessGroup | None = None) -> None:
        self._defaults, self._size, self._group = defaults, slots, group
        self._ends = frozenset(defaults.eos_token_id or ())
        self._suppressed = dict.fromkeys(defaults.suppress_tokens or (), -np.inf)
        self._slots: dict[int, int] = {}  # by the answer's number, the least recently used first
        self._steering: Steering | None = None
        self._resolved = functools.lru_cache(2 * slots)(self._resolve)

    def start(self, logits: Tensor, answers: list[Answer]) -> Draw:
        """Each answer's earlier draws must have been collected. The rows of those that are over are ignored."""
        device, failures = logits.device, {}
        if self._steering is None:
            kinds = torch.float32, torch.int32, torch.uint8
            self._steering = Steering(*(logits.new_empty(self._size, logits.shape[1], dtype=kind) for kind in kinds))
        settings = [Settings()] * len(answers)
        counted: list[tuple[int, int]] = []
        for answer in answers:  # so that none takes the slot of a later one
            if answer.number in self._slots:
                self._slots[answer.number] = self._slots.pop(answer.number)
        for row, answer in enumerate(answers):
            try:
                settings[row] = Settings() if answer.over else self._settings(answer, self._steering, counted)
            except Exception as error:
                failures[row] = error
        if counted:
            slots, tokens = upload(counted, np.int64, device).T
            self._steering.seen[slots, tokens] += 2

        seeds = [answer.seed + (len(answer.tokens) << 32) for answer in answers]
        chosen = sample(logits, upload(settings, np.float32, device), upload(seeds, np.int64, device), self._steering)
        if self._group is not None:
            dist.broadcast(chosen, group=self._group, group_src=0)
        tokens = chosen.clamp(min=0)
        scores: tuple[Tensor, ...] = ()
        rows = [row for row, answer in enumerate(answers) if answer.job.logprobs is not None]
        if rows:
            index, count = upload(rows, np.int64, device), max(answers[row].job.logprobs or 0 for row in rows)
            scores = _scores(logits[index], tokens[index], count)
        fetch = start_fetch(chosen, *scores)

        def collect() -> list[Event]:
            ids, *lists = fetch()
            scored, events = dict(zip(rows, zip(*lists, strict=True), strict=True)), []
            for row, answer in enumerate(answers):
                if answer.over:
                    continue
                if row in failures or ids[row] < 0:
                    events.append(
                        answer.fail(failures.get(row) or ArithmeticError("the model's logits are not finite"))
                    )
                    continue
                events.append((answer, _token(ids[row], answer, *scored[row]) if row in scored else Token(ids[row])))
                answer.tokens.append(ids[row])
                if len(answer.tokens) >= answer.longest or (ids[row] in self._ends and not answer.job.ignore_eos):
                    events.append(answer.end())
            return events

        return Draw(tokens, collect)

    def _resolve(self, sampling: Sampling, frequency: float, presence: float) -> Settings:
        """It is greedy at temperature 0, or unless the generation config or a setting asks otherwise."""
        given = {name: value for name, value in vars(sampling).items() if value is not None}
        usual = {name: value for name in vars(sampling) if (value := getattr(self._defaults, name)) is not None}
        settings = Settings(1, frequency_penalty=frequency, presence_penalty=presence)._replace(**usual | given)
        settings = settings._replace(top_k=min(settings.top_k, 2**31))  # it travels as a float
        samples = self._defaults.do_sample or given.keys() - {"repetition_penalty"}
        return settings if samples and settings.temperature >= _COLDEST else settings._replace(temperature=0)

    def _settings(self, answer: Answer, steering: Steering, counted: list[tuple[int, int]]) -> Settings:
        """Brings the answer's slot up to date, but for the count of its last token, which it adds to `counted`."""
        job = answer.job
        settings = self._resolved(job.sampling, job.frequency_penalty, job.presence_penalty)
        penalized = settings.repetition_penalty != 1 or job.frequency_penalty or job.presence_penalty
        if not (penalized or job.logit_bias or job.constraint or self._suppressed):
            return settings
        if (slot := self._slots.get(answer.number)) is None:
            slot = len(self._slots) if len(self._slots) < self._size else self._slots.pop(next(iter(self._slots)))
            self._slots[answer.number] = slot
            self._fill(answer, Steering(*(table[slot] for table in steering)))
        elif penalized:
            counted.append((slot, answer.tokens[-1]))
        if job.constraint:
            if answer.constraint is None:
                answer.constraint = job.constraint()
            else:
                answer.constraint.advance(answer.tokens[-1])
            allowed = answer.constraint.allowed()[: steering.allowed.shape[1]]
            steering.allowed[slot].copy_(staged(allowed.numpy(), np.uint8, steering.bias.device), non_blocking=True)
        return settings._replace(slot=slot)

    def _fill(self, answer: Answer, slot: Steering) -> None:
        size, device, prompt = len(slot.bias), slot.bias.device, len(answer.job.prompt)
        bias, tokens = np.zeros(size, np.float32), np.array(answer.tokens)
        for token, value in (answer.job.logit_bias | self._suppressed).items():
            bias[token] = value
        seen = 2 * np.bincount(tokens[prompt:], minlength=size) + (np.bincount(tokens[:prompt], minlength=size) > 0)
        slot.bias.copy_(staged(bias, np.float32, device), non_blocking=True)
        slot.seen.copy_(staged(seen[:size], np.int32, device), non_blocking=True)
        slot.allowed.fill_(1)


def score_prompt(answer: Answer, logits: Tensor, start: int) -> list[Event]:
    """The prompt's tokens that follow those from `start` on, which have given these logits."""
    ids = answer.job.prompt[start + 1 : start + 1 + len(logits)]
    events: list[Event] = []
    for first in range(0, len(ids), _ROWS):
        own = ids[first : first + _ROWS]
        tensors = _scores(
            logits[first : first + len(own)], upload(own, np.int64, logits.device), answer.job.logprobs or 0
        )
        if tensors[0].isnan().any():
            return [answer.fail(ArithmeticError("the model's logits are not finite"))]
        events += [
            (answer, _token(id, answer, *rest)) for id, *rest in zip(own, *(x.tolist() for x in tensors), strict=True)
        ]
    return events


def _scores(logits: Tensor, tokens: Tensor, count: int) -> tuple[Tensor, ...]:
    """The tokens' log-probabilities, and those of the best with their ids."""
    logprobs = logits.log_softmax(1, dtype=torch.float32).clamp_(min=-9999)  # JSON has no infinity
    return logprobs.gather(1, tokens.long()[:, None])[:, 0], *logprobs.topk(min(count, logprobs.shape[1]))


def _token(id: int, answer: Answer, logprob: float, values: list[float], best: list[int]) -> Token:
    return Token(id, logprob, list(zip(best, values, strict=True))[: answer.job.logprobs])
