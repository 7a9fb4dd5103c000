"""The runner that makes many answers at once. The GPU starts on a batch before the host has seen the last one's."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anymoe.models.generate.job import Answer, Event
from anymoe.models.generate.sampling import Draw, Sampler, score_prompt
from anymoe.models.generate.schedule import Schedule, Turn
from anymoe.models.generate.source import TooLong
from anymoe.models.generate.step import Limits, Part, Step

SCORED = 512  # tokens in a batch while a prompt is to be scored, since each has a row of logits


class Batcher:
    def __init__(
        self, step: Step, pages: int, limits: Limits, defaults: Any, graphs: bool, group: dist.ProcessGroup | None
    ) -> None:
        self.graphs, self._step, self._limits = graphs, step, limits
        self._schedule, self._sampler = Schedule(pages, limits.requests), Sampler(defaults, limits.requests, group)
        self._events: list[Event] = []
        self._flying: list[Turn] = []
        self._draw: Draw | None = None
        self._rows: dict[Answer, int] = {}  # in the draw
        self._reached: dict[Answer, int] = {}  # how many of its tokens have ever been run

    @property
    def busy(self) -> bool:
        return bool(self._schedule.answers or self._flying or self._events)

    def add(self, answer: Answer) -> None:
        job, most = answer.job, self._limits.length
        answer.longest = min(answer.longest, most)
        if (size := len(job.prompt)) + bool(job.max_tokens) > most:
            self._events.append(answer.end(TooLong(f"the prompt has {size} tokens, but the cache holds {most}")))
        elif job.max_tokens or job.score_prompt:
            self._schedule.add(answer)
        else:
            self._events.append(answer.end())

    def close(self) -> None:
        self._step.close()

    @torch.no_grad()
    def step(self) -> list[Event]:
        schedule, events, self._events = self._schedule, self._events, []
        for answer in [answer for answer in schedule.answers.values() if answer.cancelled]:
            events.append(answer.end())
            self._remove(answer)
        scoring = any(answer.job.score_prompt for answer in schedule.answers.values())
        turns = schedule.next(min(SCORED, self._limits.tokens) if scoring else self._limits.tokens)
        idle = not turns and not self._flying
        turns, logits, failures = self._launch(turns)

        if self._draw is not None:
            events += self._draw.collect()
        for turn in self._flying:
            schedule.complete(turn)
        events += [answer.fail(error) for answer, error in failures if not answer.over]
        drawn = [turn.answer for turn in turns if _draws(turn)]
        self._flying, self._rows, self._draw = turns, {answer: row for row, answer in enumerate(drawn)}, None
        if logits is not None:
            try:
                if drawn:
                    self._draw = self._sampler.start(logits[: len(drawn)], drawn)
                    self._step.carry(self._draw.tokens)
            except torch.OutOfMemoryError as error:
                events += [answer.fail(error) for answer in drawn if not answer.over]
            events += self._account(turns, logits[len(drawn) :])
        for answer, _ in events:
            if answer.over and answer.number in schedule.answers:
                self._remove(answer)
        schedule.make_room(idle)
        return events

    def _launch(self, turns: list[Turn]) -> tuple[list[Turn], Tensor | None, list[tuple[Answer, Exception]]]:
        """The turns that have run, their logits, and the errors of the others. A batch that fails is run one by one."""
        if not turns:
            return [], None, []
        try:
            return turns, self._forward(turns), []
        except Exception as error:
            if len(turns) == 1:
                return [], None, [(turns[0].answer, error)]
        good, first, rest, failures = [], [], [], []
        for turn in turns:
            _, logits, failure = self._launch([turn])
            failures += failure
            if logits is not None:
                good.append(turn)
                first.append(logits[: _draws(turn)].clone())
                rest.append(logits[_draws(turn) :].clone())
        return good, torch.cat(first + rest) if good else None, failures

    def _forward(self, turns: list[Turn]) -> Tensor:
        """The logits of the answers that draw a token, and then of the prompts that are scored."""
        parts, first, row = [], [], 0
        rest: list[int] = []
        for turn in turns:
            ids = turn.answer.tokens[turn.past : turn.past + turn.new] or [~self._rows[turn.answer]]
            parts.append(Part(ids, turn.past, turn.pages))
            row += turn.new
            first += [row - 1] * _draws(turn)
            rest += range(row - self._unscored(turn), row)
        return self._step(parts, first + rest)

    def _unscored(self, turn: Turn) -> int:
        """How many of its last rows are to be scored. An answer that was sent back has been through some before."""
        answer, end = turn.answer, turn.past + turn.new
        if not answer.job.score_prompt or end > len(answer.job.prompt):
            return 0
        return max(0, end - self._reached.get(answer, 0))

    def _account(self, turns: list[Turn], logits: Tensor) -> list[Event]:
        events = []
        for turn in turns:
            answer, end = turn.answer, turn.past + turn.new
            if count := self._unscored(turn):
                own, logits = logits[:count], logits[count:]
                try:
                    events += [] if answer.over else score_prompt(answer, own, end - count)
                except torch.OutOfMemoryError as error:
                    events.append(answer.fail(error))
            if answer not in self._reached:
                answer.cached_tokens = turn.past
            self._reached[answer] = max(end, self._reached.get(answer, 0))
            if turn.last and not answer.job.max_tokens and not answer.over:
                events.append(answer.end())
        return events

    def _remove(self, answer: Answer) -> None:
        self._schedule.remove(answer)
        self._reached.pop(answer, None)


def _draws(turn: Turn) -> bool:
    return turn.last and turn.answer.job.max_tokens > 0
