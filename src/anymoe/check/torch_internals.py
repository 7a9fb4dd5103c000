"""Makes PyTorch's meta device pass for the target GPU. Meta tensors have sizes and strides, but no memory."""

import contextlib
import inspect
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch._dynamo  # a custom op imports it on its first call; here that happens once for all targets
import torch.utils._triton
from torch.utils._python_dispatch import TorchDispatchMode

from anymoe.check.recording import Recording
from anymoe.targets import Target

DEVICE = torch.device("meta")
_MOST_READS = 10_000
_OWN_CODE = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
aten = torch.ops.aten


def impersonate(target: Target) -> None:
    """Answers the questions by which libraries choose their kernels. Never undone, like the hooks in Triton."""
    arch = target.arch
    major, minor = divmod(arch, 10) if isinstance(arch, int) else (int(arch[3:-2]), int(arch[-2], 16))
    properties = SimpleNamespace(
        name=("NVIDIA " if target.backend == "cuda" else "AMD ") + target.products[0].upper(),
        major=major,
        minor=minor,
        multi_processor_count=target.processors,
        warp_size=target.warp_size,
        shared_memory_per_block_optin=target.shared_memory,
        shared_memory_per_multiprocessor=target.shared_memory + 1024 * (target.backend == "cuda"),
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        total_memory=80 << 30,
    )
    properties.gcnArchName = arch if target.backend == "hip" else properties.name
    stream = SimpleNamespace(cuda_stream=0, synchronize=_always(None))
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "current_stream": stream,
        "get_device_properties": properties,
        "get_device_capability": (major, minor),
        "get_device_name": properties.name,
        **dict.fromkeys(("_lazy_init", "init", "set_device", "synchronize", "empty_cache"), None),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, _always(answer))
    move = torch.Tensor.to

    def to(*args: Any, **kwargs: Any) -> torch.Tensor:
        return move(*map(_redirect, args), **{name: _redirect(value) for name, value in kwargs.items()})

    patches = [
        (torch.cuda, "device", _NoGuard),
        (torch.cuda, "_DeviceGuard", _NoGuard),
        (torch.version, "cuda", (torch.version.cuda or "12.8") if target.backend == "cuda" else None),
        (torch.version, "hip", (torch.version.hip or "7.0.0") if target.backend == "hip" else None),
        (torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_meta)),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor.to(DEVICE)),
        (torch.Tensor, "to", to),
        (torch.utils._triton, "has_triton", _always(True)),
    ]
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)


def _redirect(value: Any) -> Any:
    return DEVICE if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def _always(answer: object) -> Callable[..., Any]:
    return lambda *_, **__: answer


class _NoGuard(contextlib.nullcontext[None]):
    def __init__(self, device: object) -> None:
        super().__init__()


class MetaAsGpu(TorchDispatchMode):
    """Runs custom ops' GPU bodies, which meta tensors would skip, and lets the host read tensors that hold nothing."""

    def __init__(self, recording: Recording, guess: int) -> None:
        super().__init__()
        self.recording, self.guess, self.reads = recording, guess, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = _redirect(kwargs["device"])
        if _has_python_body(op) and not any(isinstance(arg, torch.Tensor) and arg.is_cpu for arg in args[:1]):
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
        if op.overloadpacket in (aten.item, aten.is_nonzero, aten.to):  # they arrive whole from inside a custom op
            with self:
                return op.decompose(*args, **kwargs)
        if args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            invented = _invent(op, args, kwargs, self.guess)
            if invented is not None:
                self._note_read()
                return invented
        return op(*args, **kwargs)

    def _note_read(self) -> None:
        self.reads += 1
        if self.reads > _MOST_READS:
            raise RuntimeError("the function keeps reading tensors' values, which the checker does not have")
        frame = inspect.currentframe()
        while frame and frame.f_back and frame.f_code.co_filename.startswith(_OWN_CODE):
            frame = frame.f_back
        if frame:
            self.recording.host_reads[frame.f_code.co_filename, frame.f_lineno] = None


def _has_python_body(op: Any) -> bool:
    name = op.name().replace("::", "/")
    keys = ("CUDA", "CompositeExplicitAutograd")
    return op.namespace not in ("aten", "prims") and any(f"{name}/{key}" in torch.library._impls for key in keys)


def _invent(op: Any, args: Any, kwargs: dict[str, Any], guess: int) -> Any:
    """The result of an operation that needs a tensor's values, if they were all `guess`. None for any other."""
    tensor = args[0]

    def element() -> torch.Tensor:
        return torch.tensor(guess == 1 if tensor.dtype == torch.bool else guess, device="cpu").to(tensor.dtype)

    if op is aten._local_scalar_dense.default:
        return element().item()
    if op is aten._to_copy.default and kwargs.get("device", DEVICE) == torch.device("cpu"):
        return element().to(kwargs.get("dtype") or tensor.dtype).expand(tensor.shape)
    if op is aten.nonzero.default:
        return tensor.new_empty((tensor.numel() // guess, tensor.dim()), dtype=torch.int64)
    if op is aten.bincount.default:
        weights = args[1] if len(args) > 1 else None
        bins = args[2] if len(args) > 2 and args[2] else guess + 1  # `minlength` is nearly always the number of bins
        return tensor.new_empty(bins, dtype=torch.int64 if weights is None else weights.dtype)
    return None
