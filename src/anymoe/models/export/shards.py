"""Writes tensors to files as they come."""

import os
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file

from anymoe.models.export.schemes import State


def write_shards(stage: Path, states: Iterable[State], limit: int) -> None:
    """Holds at most `limit` bytes, or one tensor. It empties each state, and `staged` names the files."""
    held: State = {}
    size = 0

    def flush() -> None:
        save_file(held, stage / f"stacks-{len(os.listdir(stage)):06}.safetensors", {"format": "pt"})
        held.clear()

    for state in states:
        if held and size + sum(tensor.nbytes for tensor in state.values()) > limit:  # keep codes with their scales
            flush()
        for key in list(state):
            tensor = state.pop(key)
            if held and size + tensor.nbytes > limit:
                flush()
            size = tensor.nbytes + size * bool(held)
            whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
            held[key] = tensor.to("cpu", copy=not whole, memory_format=torch.contiguous_format)  # no views are saved
    if held:
        flush()
