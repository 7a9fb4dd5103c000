"""Answers one prompt, printing the text as it comes."""

import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh

from anymoe.models.generate.encoder import Encoder
from anymoe.models.generate.job import Answer, Job, Runner, Sampling, Token
from anymoe.models.generate.runner import open_runner
from anymoe.models.generate.source import Source, advice_on_memory, context_length, room_after
from anymoe.models.generate.text import Detokenizer, Vocabulary
from anymoe.models.server.parsers import Harmony, Parser


@dataclass(frozen=True)
class Timing:
    """How fast an answer came. The first token stands apart: it pays for the prompt and for compiling its kernels."""

    device: str
    tokens: int
    first_token_seconds: float
    tokens_per_second: float


def answer(
    source: Source, prompt: str, max_new_tokens: int, sampling: Sampling, *, system: str | None, seed: int | None
) -> Timing | None:
    """Print the model's answer on stdout. Under torchrun the experts are sharded, and later ranks return None."""
    if dist.is_torchelastic_launched() and source.device_map is not None:
        raise ValueError("--device-map is given, but must not be under torchrun, where each rank takes one device")
    context = context_length(source.config())
    tokenizer = source.tokenizer()
    ids = _tokenize(tokenizer, prompt, system, context)
    allowed = min(max_new_tokens, room_after(len(ids), context) or max_new_tokens)

    mesh = _join_ranks() if dist.is_torchelastic_launched() else None
    prints = mesh is None or dist.get_rank() == 0
    if not prints:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
    model = source.model(tokenizer, mesh)
    model.generation_config.do_sample = False
    with advice_on_memory():
        group = None if mesh is None else mesh.get_group()
        runner = open_runner(model, len(ids) + allowed, serving=False, graphs=source.graphs, group=group)
    start = time.perf_counter()
    times: list[float] = []
    tokens = _tokens(runner, made := Answer(Job(ids, allowed, sampling, seed)), times)
    _print(tokens, Vocabulary(tokenizer)) if prints else list(tokens)
    if mesh is not None:  # not after an error, when the others may never come: torchrun ends them
        runner.close()
        dist.destroy_process_group()
    if not prints:
        return None

    first, *rest = times
    if len(made.tokens) == made.longest < len(ids) + max_new_tokens:
        limit = "the model's context" if made.longest == context else "a full GPU's cache"
        print(f"The answer stops at the end of {limit} of {made.longest} tokens.", file=sys.stderr)
    device = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else "cpu"
    ranks = f"{mesh.size()} x " if mesh is not None and mesh.size() > 1 else ""
    rate = len(rest) / (rest[-1] - first) if rest else 1 / (first - start)
    return Timing(ranks + device, 1 + len(rest), first - start, rate)


def _tokens(runner: Runner, answer: Answer, times: list[float]) -> Iterator[int]:
    runner.add(answer)
    while runner.busy:
        for _, item in runner.step():
            if isinstance(item, Exception):
                raise item
            if isinstance(item, Token):
                times.append(time.perf_counter())
                yield item.id


def _print(tokens: Iterator[int], vocabulary: Vocabulary) -> None:
    """Without special tokens. Those are all that sets gpt-oss's reasoning apart, so that goes to stderr."""
    text, reasons = Detokenizer(vocabulary), False
    parser = Harmony(False) if "<|channel|>" in vocabulary.special.values() else Parser()

    def parts() -> Iterator[Any]:
        for token in tokens:
            yield from parser.add((special := vocabulary.special.get(token)) or text.add(token), bool(special))
        yield from (*parser.add(text.finish(), False), *parser.finish(cut=True), ("content", "\n"))

    for kind, piece in parts():
        if reasons and kind == "content":
            print(file=sys.stderr)
        print(piece, end="", file=sys.stderr if (reasons := kind != "content") else sys.stdout, flush=True)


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
