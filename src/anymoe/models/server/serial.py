"""The engine that makes one answer at a time, in order of arrival, on a thread of its own."""

import math
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from anymoe.models.generate.loop import Decoder
from anymoe.models.generate.sampling import count_penalty
from anymoe.models.server.engine import Busy, Job, Stream, Token

QUEUE = 1024  # jobs, with the one that runs
_ROWS = 256  # of a prompt's logits, in fp32 at once


class SerialEngine:
    def __init__(self, model: Any, *, graphs: bool) -> None:
        self.ends = frozenset(model.generation_config.eos_token_id or ())
        self._decoder = Decoder(model, graphs=graphs)
        self._jobs: dict[Stream, Job] = {}
        self._thread = ThreadPoolExecutor(1, "anymoe-engine")
        if self._decoder.graphs:  # compiles, and learns whether graphs will do, before the server says that it is ready
            ids = torch.ones(1, 2, dtype=torch.long, device=model.device)
            self._thread.submit(self._decoder.generate, ids, max_new_tokens=2).result()

    def submit(self, jobs: Sequence[Job]) -> list[Stream]:
        for stream in list(self._jobs):
            if stream.cancelled:
                self._jobs.pop(stream, None)
        if len(self._jobs) + len(jobs) > QUEUE:
            raise Busy(f"{len(self._jobs)} answers are waiting, and the queue holds {QUEUE}: try again later")
        streams = [Stream() for _ in jobs]
        for stream, job in zip(streams, jobs, strict=True):
            self._jobs[stream] = job
            self._thread.submit(self._run, stream)
        return streams

    def close(self) -> None:
        for stream in list(self._jobs):
            stream.cancel()
        self._thread.shutdown(wait=False)

    def _run(self, stream: Stream) -> None:
        if (job := self._jobs.get(stream)) is None:
            return
        end: Exception | None = None
        try:
            if not stream.cancelled:
                self._answer(job, stream)
        except torch.OutOfMemoryError:
            self._decoder.close()
            end = MemoryError(f"the GPU has too little memory for a prompt of {len(job.prompt)} tokens and its answer")
        except Exception as error:
            traceback.print_exc()
            end = RuntimeError(str(error))  # the error itself would keep its frames' tensors
        finally:
            self._jobs.pop(stream, None)
            stream.put(end)

    @torch.no_grad()
    def _answer(self, job: Job, stream: Stream) -> None:
        model = self._decoder.model
        ids = torch.tensor([job.prompt], device=model.device)
        if job.score_prompt:
            self._score(ids, job, stream)
        if not job.max_tokens:
            return
        steps, defaults = _Steps(job, stream), model.generation_config
        options = job.sampling.options(defaults, sample=bool(defaults.do_sample))
        options |= {"max_new_tokens": job.max_tokens, "stopping_criteria": [lambda *_, **__: stream.cancelled]}
        options["logits_processor"] = processors = []
        if job.logit_bias:
            options["sequence_bias"] = {(token,): float(bias) for token, bias in job.logit_bias.items()}
        if job.frequency_penalty or job.presence_penalty:
            processors.append(count_penalty(len(job.prompt), job.frequency_penalty, job.presence_penalty))
        if job.constraint:
            processors.append(steps.constrain)
        if job.ignore_eos:
            options["eos_token_id"] = None
        torch.seed() if job.seed is None else torch.manual_seed(job.seed)
        self._decoder.generate(ids, streamer=steps, watch=None if job.logprobs is None else steps.watch, **options)

    def _score(self, ids: Tensor, job: Job, stream: Stream) -> None:
        logits = self._decoder.model(input_ids=ids, use_cache=False).logits[0, :-1]
        for start in range(0, len(logits), _ROWS):
            logprobs = logits[start : start + _ROWS].float().log_softmax(-1)
            for token in _scored(job.prompt[start + 1 : start + 1 + _ROWS], logprobs, job.logprobs or 0):
                stream.put(token)


class _Steps:
    """A job's part in each step of the decoder: two logits processors, and a streamer."""

    def __init__(self, job: Job, stream: Stream) -> None:
        self.job, self.stream = job, stream
        self.constraint = job.constraint() if job.constraint else None
        self.logprobs: Tensor | None = None

    def watch(self, ids: Tensor, scores: Tensor) -> Tensor:
        self.logprobs = scores.log_softmax(-1)
        return scores

    def constrain(self, ids: Tensor, scores: Tensor) -> Tensor:
        assert self.constraint is not None
        allowed = self.constraint.allowed()[: scores.shape[1]].to(scores.device)
        # A generation config may forbid all that the grammar allows, and sampling from nothing would break the GPU.
        return scores.clamp(min=-1e9).masked_fill(~allowed, -math.inf)

    def put(self, ids: Tensor) -> None:
        if ids.ndim == 2:  # the prompt
            return
        token = int(ids)
        if self.logprobs is None:
            self.stream.put(Token(token))
        else:
            self.stream.put(_scored([token], self.logprobs, self.job.logprobs or 0)[0])
        if self.constraint is not None:
            self.constraint.advance(token)

    def end(self) -> None:
        pass


def _scored(ids: list[int], logprobs: Tensor, count: int) -> list[Token]:
    logprobs = logprobs.clamp(min=-9999)  # JSON has no infinity
    own = logprobs.gather(1, torch.tensor(ids, device=logprobs.device)[:, None])[:, 0]
    values, best = logprobs.topk(min(count, logprobs.shape[1]))
    rows = zip(ids, own.tolist(), best.tolist(), values.tolist(), strict=True)
    return [Token(token, logprob, list(zip(others, theirs, strict=True))) for token, logprob, others, theirs in rows]
