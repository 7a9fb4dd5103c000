"""Answers one prompt, printing the text as it comes."""

import os
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import TextStreamer

from anymoe.models.generate.encoder import Encoder
from anymoe.models.generate.loop import Decoder
from anymoe.models.generate.sampling import Sampling
from anymoe.models.generate.source import Source, advice_on_memory, context_length, room_after


@dataclass(frozen=True)
class Timing:
    """How fast an answer came. The first token stands apart: it pays for the prompt and for compiling kernels."""

    device: str
    tokens: int
    first_token_seconds: float
    tokens_per_second: float


class _TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []  # of the prompt, then of each new token

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)


def answer(
    source: Source, prompt: str, max_new_tokens: int, sampling: Sampling, *, system: str | None, seed: int | None
) -> Timing | None:
    """Print the model's answer on stdout. Under torchrun the experts are sharded, and later ranks return None."""
    if dist.is_torchelastic_launched() and source.device_map is not None:
        raise ValueError("--device-map is given, but must not be under torchrun, where each rank takes one device")
    context = context_length(source.config())
    tokenizer = source.tokenizer()
    ids = torch.tensor([_tokenize(tokenizer, prompt, system, context)])
    allowed = min(max_new_tokens, room_after(ids.shape[1], context) or max_new_tokens)

    mesh = _join_ranks() if dist.is_torchelastic_launched() else None
    streamer = _TimedStreamer(tokenizer) if mesh is None or dist.get_rank() == 0 else None
    if streamer is None:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
    model = source.model(tokenizer, mesh)
    if seed is not None and streamer is not None:  # the first rank chooses for all
        torch.manual_seed(seed)
    decoder = Decoder(model, graphs=source.graphs, group=None if mesh is None else mesh.get_group())
    options = sampling.options(model.generation_config)
    with advice_on_memory():
        decoder.generate(ids.to(model.device), streamer=streamer, max_new_tokens=allowed, **options)
    if mesh is not None:  # not after an error, when the others may never come: torchrun ends them
        decoder.close()
        dist.destroy_process_group()
    if streamer is None:
        return None

    start, first, *rest = streamer.times
    if 1 + len(rest) == allowed < max_new_tokens:
        print(f"The answer stops at the end of the model's context of {context} tokens.", file=sys.stderr)
    device = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "cpu"
    ranks = f"{mesh.size()} x " if mesh is not None and mesh.size() > 1 else ""
    rate = len(rest) / (rest[-1] - first) if rest else 1 / (first - start)
    return Timing(ranks + device, 1 + len(rest), first - start, rate)


def _tokenize(tokenizer: Any, prompt: str, system: str | None, context: int | None) -> list[int]:
    encoder = Encoder(tokenizer, context)
    if not tokenizer.chat_template:
        if system is not None:
            raise ValueError("--system is given, but the model has no chat template to put it in")
        return encoder.text(prompt)
    chat = [{"role": "system", "content": system}] * (system is not None) + [{"role": "user", "content": prompt}]
    return encoder.chat(chat)[0]


def _join_ranks() -> DeviceMesh:
    """All of torchrun's ranks: over NCCL, or over gloo on CPUs and where ranks share a GPU, which NCCL refuses."""
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    assert dist.group.WORLD is not None
    return DeviceMesh.from_group(dist.group.WORLD, "cuda" if gpus else "cpu")
