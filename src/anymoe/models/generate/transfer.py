"""Copies between the host and the GPU that wait for no kernel, so that the host can run a step ahead."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def staged(values: Any, dtype: Any, device: torch.device) -> Tensor:
    """A tensor on the host that a copy with `non_blocking` can take to the device."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, dtype: Any, device: torch.device) -> Tensor:
    return staged(values, dtype, device).to(device, non_blocking=device.type == "cuda")


def start_fetch(*tensors: Tensor) -> Callable[[], list[Any]]:
    """Queue their copies. The function returned gives them as lists, and waits for no work queued since."""
    copies = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
    event = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    def wait() -> list[Any]:
        if event is not None:
            event.synchronize()
        return [copy.tolist() for copy in copies]

    return wait
