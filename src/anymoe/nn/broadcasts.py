"""DistributedDataParallel broadcasts all buffers before every forward pass, and packed weights are buffers."""

import functools
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from anymoe.formats import Packed
from anymoe.private.torch import ignored_by_ddp


def broadcast_packed_once(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A hook for when a module is given a child. Packed weights are frozen, so DDP's first broadcast is enough."""
    if isinstance(parent, DistributedDataParallel) and name == "module" and child is not None:
        packed = ((prefix, module) for prefix, module in child.named_modules() if isinstance(module, Packed))
        if names := {key for prefix, module in packed for key, _ in module.named_buffers(prefix)}:
            parent.register_forward_pre_hook(functools.partial(_ignore, names))


def _ignore(names: set[str], ddp: nn.Module, _: Any) -> None:
    ignored_by_ddp(ddp).update(names)
