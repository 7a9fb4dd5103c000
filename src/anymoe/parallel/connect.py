"""Sets up the peer transport, on every rank or on none."""

from typing import Any

import torch
import torch.distributed as dist

from anymoe.parallel.headers import Settings


class Unavailable(Exception):
    """Why the peer transport cannot work. All ranks raise it together."""


def gather(group: dist.ProcessGroup, device: torch.device, value: Any) -> list[Any]:
    """Each rank's value."""
    values = [None] * group.size()
    with torch.accelerator.device_index(device.index):  # NCCL sends objects through the current device
        dist.all_gather_object(values, value, group)
    return values


def connect(group: dist.ProcessGroup, settings: Settings, device: torch.device) -> Any:
    raise Unavailable("its kernels need a GPU")
