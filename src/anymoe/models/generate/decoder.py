"""The runner for models that cannot be batched: one answer at a time, on the model's own cache."""

import copy
import functools
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anymoe.models.generate.cuda_graph import NoGraph, check_placement, input_device, on_gpu, record
from anymoe.models.generate.job import Answer, Event, Job
from anymoe.models.generate.paged import Unfit
from anymoe.models.generate.probe import LENGTH, Choices, check_rope, compare, probe_ids
from anymoe.models.generate.sampling import Sampler, score_prompt
from anymoe.models.generate.static_cache import DecodeStep
from anymoe.models.private import ATTENTION_IMPLEMENTATION, next_arguments

SMALLEST, STRIDE = 256, 4096  # the cache's capacity doubles from the one to the other, then grows by the other
CHUNK = 1024  # tokens of a prompt, in one forward pass
BACK = 8  # a prompt is kept but for its last tokens, which open the answer and may be gone from the next turn's
Arguments = dict[str, Any]


class Decoder:
    """In CUDA graphs where they are right, and else it says on stderr why not.

    Args:
        serving: compile and record now, and keep each prompt's cache for the next turn.
        group: the ranks over which the model's experts are sharded.
    """

    def __init__(
        self, model: Any, *, serving: bool = False, graphs: bool = True, group: dist.ProcessGroup | None = None
    ) -> None:
        self.model, self.group, self._serving = model, group, serving
        self.graphs = graphs and on_gpu(model)
        self._sampler = Sampler(model.generation_config, 1, group)
        self._steps: dict[int, tuple[DecodeStep, Callable[[], Tensor]]] = {}
        self._queue: deque[tuple[Answer, Iterator[list[Event]]]] = deque()
        self._kept: tuple[list[int], Any] = [], None
        if serving and self.graphs:
            self._warm_up()

    @property
    def busy(self) -> bool:
        return bool(self._queue)

    def add(self, answer: Answer) -> None:
        self._queue.append((answer, self._answer(answer)))

    @torch.no_grad()
    def step(self) -> list[Event]:
        events = [answer.end() for answer, _ in self._queue if answer.cancelled]
        if self._queue and not (first := self._queue[0])[0].over:
            try:
                events += next(first[1])
            except Exception as error:
                if isinstance(error, torch.OutOfMemoryError):
                    self.close()
                events.append(first[0].fail(error))
        if any(answer.over for answer, _ in events):
            self._queue = deque(entry for entry in self._queue if not entry[0].over)
        return events

    def close(self) -> None:
        if self._steps:
            torch.cuda.synchronize(self.model.device)
        self._steps, self._kept = {}, ([], None)

    @torch.no_grad()
    def _warm_up(self) -> None:
        self.add(Answer(Job(probe_ids(self.model), 2, ignore_eos=True)))
        while self.busy:
            self.step()
        capacity = SMALLEST
        try:
            while self.graphs and capacity in self._steps and capacity < STRIDE:
                self._enter(self._steps[capacity][0].arguments, capacity)
                capacity *= 2
        except torch.OutOfMemoryError:  # short answers may still fit
            self.close()

    def _answer(self, answer: Answer) -> Iterator[list[Event]]:
        if not (answer.job.max_tokens or answer.job.score_prompt):
            yield [answer.end()]
        logits, arguments = yield from self._prefill(answer)
        if not answer.job.max_tokens:
            yield [answer.end()]
        step = None
        if self.graphs and answer.job.max_tokens > 1:
            try:
                step, replay = self._enter(arguments, len(answer.tokens))
                arguments = {}  # frees the prompt's copy of the cache
            except NoGraph as reason:
                self.graphs = False
                if self.group is None or self.group.rank() == 0:
                    print(f"Decoding without CUDA graphs: {reason}.", file=sys.stderr)
        while True:
            draw = self._sampler.start(logits, [answer])
            # The GPU starts on the next token before the host has seen this one, so it never waits for the host.
            if step is not None and len(answer.tokens) + 1 < answer.longest:
                if len(answer.tokens) >= step.capacity:
                    step, replay = self._enter(step.arguments, step.capacity)
                step.token.copy_(draw.tokens)
                logits = replay()
            yield draw.collect()
            if step is None:
                logits, arguments = self._forward(answer.tokens, arguments, 1, first=False)
                logits = logits[-1:]

    def _prefill(self, answer: Answer) -> Generator[list[Event], None, tuple[Tensor, Arguments]]:
        """The last token's logits [1,V], and the next step's arguments."""
        prompt, scored = answer.job.prompt, answer.job.score_prompt
        whole, start, ends = self._arguments(prompt, scored), 0, {len(prompt)}
        if (self._serving or len(prompt) > CHUNK) and self._continues:
            if not scored and 0 < len(self._kept[0]) < len(prompt) and prompt[: len(self._kept[0])] == self._kept[0]:
                answer.cached_tokens = start = len(self._kept[0])
                whole["cache"] = copy.deepcopy(self._kept[1])
            ends |= {*range(start + CHUNK, len(prompt), CHUNK)}
            if self._serving and not scored and len(prompt) - BACK > start:
                ends.add(len(prompt) - BACK)
                self._kept = [], None
        for end in sorted(ends):
            logits, arguments = self._forward(prompt[:end], _cut(whole, len(prompt), end), end - start, first=True)
            whole["cache"] = arguments.get("cache")
            if self._serving and end == len(prompt) - BACK:
                self._kept = prompt[:end], copy.deepcopy(whole["cache"])
            yield score_prompt(answer, logits, start) if scored else []
            start = end
        return logits[-1:], arguments

    @functools.cached_property
    def _continues(self) -> bool:
        """Whether a copy of the model's cache takes several more tokens as if they had come with the first."""
        kinds = getattr(self.model.config.get_text_config(decoder=True), "layer_types", None) or ()
        if "reference_sliding_attention" in kinds:  # it sees all of its first call, and a window of the rest
            return False
        ids, half = probe_ids(self.model), LENGTH // 2
        whole, choices = self._arguments(ids, True), Choices(self.model)
        with choices.noting():
            expected, _ = self._forward(ids, self._arguments(ids, True), LENGTH, True)

        def second_half(cache: Any) -> Tensor:
            with choices.following(range(half, LENGTH)):
                return self._forward(ids, whole | {"cache": cache}, half, True)[0]

        try:
            check_rope(self.model)
            with choices.following(range(half)):
                early, arguments = self._forward(ids[:half], _cut(whole, LENGTH, half), half, True)
            late = second_half(copy.deepcopy(arguments["cache"]))
            compare(torch.cat([early, late]), expected, self.model.dtype, self.group)
            # What a dropped state costs can pass for rounding, so a changed one must show.
            for name in ("conv_states", "recurrent_states"):
                cache = copy.deepcopy(arguments["cache"])
                states = [x for layer in cache.layers for x in getattr(layer, name, {}).values() if x is not None]
                for state in states:
                    state += 1
                if states and late.equal(second_half(cache)):
                    return False
        except (Unfit, ValueError, TypeError, AttributeError, LookupError, RuntimeError):
            return False
        return True

    def _arguments(self, prompt: list[int], all_logits: bool) -> Arguments:
        """What transformers' `generate` makes ready for the model: its cache, its positions and the like."""

        def taken(
            model: Any,
            input_ids: Any,
            logits_processor: Any,
            stopping_criteria: Any,
            generation_config: Any,
            **rest: Any,
        ) -> Any:
            return rest

        ids = torch.tensor([prompt], device=input_device(self.model))
        options = {"attention_mask": torch.ones_like(ids), "num_beams": 1, "num_return_sequences": 1, "use_cache": True}
        arguments = self.model.generate(
            ids, custom_generate=taken, max_new_tokens=1, cache_implementation=None, **options
        )
        return arguments | {"logits_to_keep": 0} if all_logits and "logits_to_keep" in arguments else arguments

    def _forward(self, tokens: list[int], arguments: Arguments, new: int, first: bool) -> tuple[Tensor, Arguments]:
        """transformers' own step for the last `new` tokens, on its growing cache."""
        model, ids = self.model, torch.tensor([tokens], device=input_device(self.model))
        inputs = model.prepare_inputs_for_generation(
            ids, next_sequence_length=new, is_first_iteration=first, **arguments
        )
        if "logits_to_keep" in arguments:  # some models put their config's in its place
            inputs["logits_to_keep"] = arguments["logits_to_keep"]
        out = model(**inputs, return_dict=True)
        return out.logits[0], next_arguments(model)(out, dict(arguments), model.config.is_encoder_decoder)

    def _enter(self, arguments: Arguments, length: int) -> tuple[DecodeStep, Callable[[], Tensor]]:
        """A recorded step that holds these `length` tokens and has room for more."""
        capacity = max(SMALLEST, 1 << length.bit_length()) if length < STRIDE else (length // STRIDE + 1) * STRIDE
        if capacity not in self._steps:
            if first := not self._steps:
                check_placement(self.model, self.group)
                attention = getattr(self.model.config.get_text_config(), ATTENTION_IMPLEMENTATION)
                if attention not in ("sdpa", "eager"):
                    raise NoGraph(f"the model's attention is {attention}, which takes no mask")
            self._steps = {size: kept for size, kept in self._steps.items() if size <= STRIDE}
            step = DecodeStep(self.model, arguments, capacity)
            self._steps[capacity] = step, record(step, self.model.device, check=first)
        self._steps[capacity][0].load(arguments, length)
        return self._steps[capacity]


def _cut(arguments: Arguments, length: int, end: int) -> Arguments:
    """Those of the first `end` tokens."""
    return {
        name: x[..., :end] if torch.is_tensor(x) and x.shape[-1:] == (length,) else x for name, x in arguments.items()
    }
