"""The token loop of `generate` and `serve`. transformers prepares its logits processors and stopping rules."""

import functools
import sys
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anymoe.models.generate.cuda_graph import NoGraph, record
from anymoe.models.generate.static_cache import DecodeStep, find_cache
from anymoe.models.private import ATTENTION_IMPLEMENTATION, next_arguments

SMALLEST, STRIDE = 256, 4096  # the cache's capacity doubles from the one to the other, then grows by the other


class Decoder:
    """Decodes one sequence at a time: in CUDA graphs where they are right, and else says on stderr why not.

    Args:
        group: the ranks over which the model's experts are sharded. All take the tokens that the first one chooses.
    """

    def __init__(self, model: Any, *, graphs: bool = True, group: dist.ProcessGroup | None = None) -> None:
        self.model, self.group = model, group
        self.graphs = graphs and on_gpu(model)
        self._generate = model.generate
        self._steps: dict[int, tuple[DecodeStep, Callable[[], Tensor]]] = {}

    def generate(self, input_ids: Tensor, *, streamer: Any = None, watch: Any = None, **options: Any) -> Tensor:
        """The prompt [1,T] with its answer. The options are those of transformers' `generate`, beams aside.

        Args:
            watch: a logits processor that runs before all others, and so sees the model's own logits.
        """
        if input_ids.shape[0] != 1:
            raise ValueError(f"input_ids is {list(input_ids.shape)}, but must be one sequence")
        options |= {"attention_mask": torch.ones_like(input_ids), "num_beams": 1, "num_return_sequences": 1}
        loop = functools.partial(self._loop, streamer=streamer, watch=watch)
        return self._generate(input_ids, custom_generate=loop, streamer=streamer, use_cache=True, **options)

    def close(self) -> None:
        """Free the graphs and their caches. NCCL cannot shut down while a graph holds its kernels."""
        if self._steps:
            torch.cuda.synchronize(self.model.device)
        self._steps = {}

    def _loop(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        streamer: Any,
        watch: Any,
        **arguments: Any,
    ) -> Tensor:
        if watch is not None:
            logits_processor.insert(0, watch)
        ids, step, done = input_ids, None, False
        logits, arguments = self._forward(ids, arguments, first=True)
        if self.graphs and generation_config.max_length > ids.shape[1] + 1:
            try:
                step, replay = self._enter(arguments, ids.shape[1])
                find_cache(arguments)[1].layers.clear()  # frees the prompt's copy, which our caller still holds
            except NoGraph as reason:
                self.graphs = False
                if self.group is None or self.group.rank() == 0:
                    print(f"Decoding without CUDA graphs: {reason}.", file=sys.stderr)

        while not done:
            scores = logits_processor(ids, logits.to(ids.device, torch.float32, copy=True))
            token = scores.softmax(-1).multinomial(1) if generation_config.do_sample else scores.argmax(-1, True)
            if self.group is not None:
                dist.broadcast(token, group=self.group, group_src=0)
            ids = torch.cat([ids, token], 1)
            fetch = _start_fetch(torch.cat([token[0], stopping_criteria(ids, scores)]))
            # The GPU starts on the next token before the host has seen this one, so it never waits for the host.
            if step is not None and ids.shape[1] < generation_config.max_length:
                if ids.shape[1] > step.capacity:
                    step, replay = self._enter(step.arguments, step.capacity)
                step.token.copy_(token)
                logits = replay()
            token, done = fetch().split(1)
            if streamer is not None:
                streamer.put(token)
            if step is None and not done:
                logits, arguments = self._forward(ids, arguments, first=False)
        if streamer is not None:
            streamer.end()
        return ids

    def _forward(self, ids: Tensor, arguments: dict[str, Any], first: bool) -> tuple[Tensor, dict[str, Any]]:
        """transformers' own step, on its growing cache: the logits [1,V] and the next step's arguments."""
        model, new = self.model, None if first else 1
        inputs = model.prepare_inputs_for_generation(
            ids, next_sequence_length=new, is_first_iteration=first, **arguments
        )
        out = model(**inputs, return_dict=True)
        arguments = next_arguments(model)(out, arguments, model.config.is_encoder_decoder)
        return out.logits[:, -1], arguments

    def _enter(self, arguments: dict[str, Any], length: int) -> tuple[DecodeStep, Callable[[], Tensor]]:
        """A recorded step that holds these `length` tokens and has room for more. Attention pays for all the room."""
        capacity = max(SMALLEST, 1 << length.bit_length()) if length < STRIDE else (length // STRIDE + 1) * STRIDE
        if capacity not in self._steps:
            if first := not self._steps:
                self._check_placement()
            self._steps = {size: kept for size, kept in self._steps.items() if size <= STRIDE}
            step = DecodeStep(self.model, arguments, capacity)
            self._steps[capacity] = step, record(step, self.model.device, check=first)
        self._steps[capacity][0].load(arguments, length)
        return self._steps[capacity]

    def _check_placement(self) -> None:
        if len(devices := _devices(self.model)) > 1:
            names = sorted("offloaded" if device.type == "meta" else str(device) for device in devices)
            raise NoGraph(f"the model's weights are in several places ({', '.join(names)})")
        if self.group is not None and (backend := dist.get_backend(self.group)) != "nccl":
            raise NoGraph(f"the ranks talk over {backend}, which needs the host")
        if (attention := getattr(self.model.config.get_text_config(), ATTENTION_IMPLEMENTATION)) not in (
            "sdpa",
            "eager",
        ):
            raise NoGraph(f"the model's attention is {attention}, which takes no mask")


def on_gpu(model: Any) -> bool:
    return any(device.type == "cuda" for device in _devices(model))


def _devices(model: Any) -> set[torch.device]:
    return {tensor.device for tensor in chain(model.parameters(), model.buffers())}


def _start_fetch(x: Tensor) -> Callable[[], Tensor]:
    """Queue a copy to the host. The function returned waits for it, but not for work queued since."""
    if not x.is_cuda:
        return x.cpu
    copy, event = x.to("cpu", non_blocking=True), torch.cuda.current_stream(x.device).record_event()

    def wait() -> Tensor:
        event.synchronize()
        return copy

    return wait
