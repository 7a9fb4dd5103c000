"""Turns a request into the engine's jobs, or refuses it. It runs on any thread."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from anymoe.models.generate.encoder import Encoder
from anymoe.models.generate.job import Job, Sampling
from anymoe.models.generate.source import TooLong, room_after
from anymoe.models.generate.text import Vocabulary
from anymoe.models.server.dialect import Dialect
from anymoe.models.server.grammar import Grammars
from anymoe.models.server.guard import Refusal
from anymoe.models.server.parsers import Parser
from anymoe.models.server.requests import Chat, Common, Completion, parse

_UNLIMITED = 4096  # an answer's tokens, when neither the request nor the model names a limit
_SCORES = 1 << 21  # log-probabilities of prompts, in one reply


@dataclass(frozen=True)
class Order:
    """A request, with a job for each of its choices."""

    request: Chat | Completion
    jobs: list[Job]
    parser: Callable[[], Parser] = Parser


class Preparer:
    def __init__(self, name: str, tokenizer: Any, context: int | None, size: int, ends: frozenset[int]) -> None:
        self.name, self.context, self._size = name, context, size
        self.vocabulary = Vocabulary(tokenizer)
        self._encoder, self._grammars = Encoder(tokenizer, context), Grammars(tokenizer, size, ends)
        self._dialect = Dialect(self._encoder) if tokenizer.chat_template else None

    def chat(self, body: bytes) -> Order:
        chat = parse(Chat, body)
        self._check(chat)
        if (dialect := self._dialect) is None:
            raise ValueError(f"{self.name} has no chat template, but needs one for messages; try /v1/completions")
        tools = [] if chat.tool_choice == "none" else [tool.model_dump() for tool in chat.tools]
        forced, schema = chat.forced(), chat.answer_schema()
        if tools and not dialect.reads_calls:
            raise ValueError(f"tools is given, but the chat template of {self.name} has no known form of tool calls")
        if tools and (forced or schema is not None) and dialect.calls is None:
            raise ValueError(f"{self.name} takes tools only with tool_choice auto, and with no response_format")
        turns = dialect.turns([message.turn() for message in chat.messages], tools)
        ids, text = self._encoder.chat(turns, tools or None, chat.variables())
        options: dict[str, Any] = {"logprobs": chat.top_logprobs if chat.logprobs else None}
        if constrained := bool(forced or schema is not None):
            functions = forced or [tool["function"] for tool in tools]
            parallel = chat.parallel_tool_calls and isinstance(chat.tool_choice, str)
            options["constraint"] = self._grammars.answer(
                dialect, text, None if forced else schema, functions, parallel
            )
        jobs = self._jobs(chat, ids, chat.max_completion_tokens or chat.max_tokens or -1, options)
        return Order(chat, jobs, functools.partial(dialect.parser, text, tools, constrained))

    def completion(self, body: bytes) -> Order:
        request = parse(Completion, body)
        self._check(request)
        scored, schema = request.echo and request.logprobs is not None, request.answer_schema()
        options: dict[str, Any] = {"logprobs": request.logprobs, "score_prompt": scored}
        options["constraint"] = None if schema is None else self._grammars.json(schema)
        jobs = []
        for prompt in request.prompt:
            ids = self._encoder.text(prompt) if isinstance(prompt, str) else prompt
            jobs += self._jobs(request, ids, request.max_tokens, options)
        if scored and (count := sum(len(job.prompt) for job in jobs) * (1 + (request.logprobs or 0))) > _SCORES:
            raise ValueError(f"echo asks for {count:,} log-probabilities, but must ask for at most {_SCORES:,}")
        return Order(request, jobs)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise Refusal(404, f"model is {name!r}, but this server has only {self.name!r}", "model_not_found")

    def _check(self, request: Common) -> None:
        self.check_model(request.model)
        if (token := max(request.logit_bias, default=0)) >= self._size:
            raise ValueError(f"logit_bias names token {token}, but the model has {self._size}")

    def _jobs(self, request: Common, ids: list[int], wanted: int, options: dict[str, Any]) -> list[Job]:
        room = room_after(len(ids), self.context)
        if max(ids) >= self._size:  # on a GPU, that would end every later request too
            raise ValueError(f"the prompt holds token {max(ids)}, but the model has {self._size}")
        if room is not None and wanted > room:
            raise TooLong(
                f"the prompt has {len(ids)} tokens and max_tokens is {wanted}, "
                f"but together they must fit the model's context of {self.context}"
            )
        top_k = None if request.top_k is None else max(request.top_k, 0)
        job = Job(
            ids,
            (room or _UNLIMITED) if wanted < 0 else wanted,
            Sampling(request.temperature, top_k, request.top_p, request.min_p, request.repetition_penalty),
            logit_bias=request.logit_bias,
            frequency_penalty=request.frequency_penalty,
            presence_penalty=request.presence_penalty,
            ignore_eos=request.ignore_eos and not options.get("constraint"),
            **options,
        )
        seeds = [None if request.seed is None else request.seed + index for index in range(request.n)]
        return [dataclasses.replace(job, seed=seed) for seed in seeds]
