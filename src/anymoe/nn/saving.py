"""Writes a file whole or not at all, from one process or from several ranks."""

import os
import socket
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor


def write_whole(tensors: dict[str, Tensor], file: str | os.PathLike[str], mesh: Any = None) -> None:
    """With a mesh, all its ranks call this with the same tensors. On each machine one of them writes each path, and
    none returns before all files are in place. If a write fails, all raise."""
    path, failure = Path(os.path.expanduser(file)), None
    place = (socket.gethostname(), os.path.realpath(path.parent), path.name)
    rank = 0 if mesh is None else dist.get_rank()
    if rank == min(theirs for theirs, where in _gather((rank, place), mesh) if where == place):
        try:
            _replace(tensors, path)
        except (OSError, SafetensorError) as error:
            failure = f"cannot write {file}: {error}"
    if failure := next(filter(None, _gather(failure, mesh)), None):
        raise OSError(failure)


def _replace(tensors: dict[str, Tensor], path: Path) -> None:
    """The new file is on the disk before it takes the name, so not even a loss of power leaves half of one."""
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
        save_file(tensors, new := os.path.join(folder, path.name))
        with open(new, "r+b") as written:
            os.fsync(written.fileno())
        os.replace(new, path)


def _gather(value: Any, mesh: Any) -> list[Any]:
    """Each rank's value, one dimension of the mesh after the other."""
    values = [value]
    for group in () if mesh is None else mesh.get_all_groups():
        parts: list[Any] = [None] * group.size()
        with torch.inference_mode(False), torch.device("cpu"):  # gloo's threads cannot write to inference tensors
            dist.all_gather_object(parts, values, group)
        values = [each for part in parts for each in part]
    return values
