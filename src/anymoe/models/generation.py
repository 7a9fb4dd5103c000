"""Answers one prompt, printing the text as it comes."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, TextStreamer

from anymoe.models.loading import load


@dataclass(frozen=True)
class Timing:
    """How fast an answer came. The first token stands apart: it pays for the prompt and for compiling kernels."""

    device: str
    tokens: int
    first_token_seconds: float
    tokens_per_second: float


class _TimedStreamer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self.times: list[float] = []  # of the prompt, then of each new token

    def put(self, value: Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)


def answer(name_or_folder: str, prompt: str, max_new_tokens: int) -> Timing:
    """Print the model's greedy answer on stdout. It runs on the GPU when there is one."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = load(name_or_folder, device_map=device)
    if not model.can_generate():
        raise ValueError(f"{name_or_folder} is a {type(model).__name__}, which does not generate text")
    tokenizer = AutoTokenizer.from_pretrained(name_or_folder, trust_remote_code=False)
    if tokenizer.get_vocab().keys() <= tokenizer.get_added_vocab().keys():  # what transformers makes of no files
        raise FileNotFoundError(f"{name_or_folder} has no tokenizer files")

    inputs: Any
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    ids = inputs["input_ids"].to(device)
    streamer = _TimedStreamer(tokenizer)
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        num_beams=1,
        streamer=streamer,
    )

    start, first, *rest = streamer.times
    rate = len(rest) / (rest[-1] - first) if rest else 1 / (first - start)
    return Timing(torch.cuda.get_device_name() if device == "cuda" else device, 1 + len(rest), first - start, rate)
