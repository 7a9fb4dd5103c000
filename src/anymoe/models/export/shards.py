"""Writes tensors to files as they come."""

import os
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file

from anymoe.models.export.schemes import State


def write_shards(stage: Path, states: Iterable[State], limit: int) -> None:
    """Each file has at most `limit` bytes, or one tensor. It empties each state, and `staged` names the files.

    Tensors wait in one buffer. On the heap, among the larger ones that they were made from, they took twice the memory.
    """
    buffer, held, used = torch.empty(limit, dtype=torch.uint8, device="cpu"), State(), 0

    def write(tensors: State) -> None:
        if tensors:
            save_file(tensors, stage / f"stacks-{len(os.listdir(stage)):06}.safetensors", {"format": "pt"})

    for state in states:
        ahead = sum(tensor.nbytes + 8 for tensor in state.values())  # so that codes stay with their scales
        for key in list(state):
            tensor = state.pop(key).detach()
            if tensor.nbytes > limit:
                write({key: tensor.cpu().contiguous()})
                continue
            if used + max(ahead, tensor.nbytes) > limit:
                write(held)
                held, used = {}, 0
            held[key] = buffer[used : used + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
            used, ahead = used + tensor.nbytes + -tensor.nbytes % 8, 0
    write(held)
