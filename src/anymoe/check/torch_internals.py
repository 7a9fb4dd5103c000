"""Makes PyTorch's meta device pass for the target GPU. Meta tensors have sizes and strides, but no memory."""

import contextlib
import inspect
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch._dynamo  # a custom op imports it on its first call; here that happens once for all targets
import torch.utils._device
import torch.utils._triton
from torch.utils._python_dispatch import TorchDispatchMode

from anymoe.check.recording import Recording
from anymoe.targets import Target

DEVICE, GPU = torch.device("meta"), torch.device("cuda", 0)  # where tensors are, and where they say they are
_MOST_READS = 10_000
_OWN_CODE = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
_KNOW_BETTER = (_OWN_CODE[0], os.path.dirname(os.path.dirname(__file__)) + os.sep)  # PyTorch and anymoe handle meta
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
    index, context, module = torch.Tensor.get_device, torch.utils._device.DeviceContext, torch.get_device_module
    torch.utils._device._device_constructors()  # it remembers them, and must do so before some are replaced
    patches: list[tuple[object, str, object]] = [
        (torch.cuda, "device", _NoGuard),
        (torch.cuda, "_DeviceGuard", _NoGuard),
        (torch.version, "cuda", (torch.version.cuda or "12.8") if target.backend == "cuda" else None),
        (torch.version, "hip", (torch.version.hip or "7.0.0") if target.backend == "hip" else None),
        (torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_meta)),
        (torch.Tensor, "is_meta", _disguised(torch.Tensor.is_meta, True, False)),
        *((owner, "device", _disguised(owner.device, DEVICE, GPU)) for owner in (torch.Tensor, torch.UntypedStorage)),
        (torch.Tensor, "type", _named_as_cuda(torch.Tensor.type)),
        (torch.accelerator, "is_available", _always(True)),
        (torch.accelerator, "device_count", _always(1)),
        (torch.accelerator, "current_accelerator", _always(torch.device("cuda"))),
        (torch, "get_device_module", lambda device=None: module(device or GPU)),
        (torch.Tensor, "get_device", lambda tensor: 0 if tensor.is_meta else index(tensor)),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor.to(DEVICE)),
        # These reach for the device before any dispatch mode is asked.
        *((torch.Tensor, name, _redirected(getattr(torch.Tensor, name))) for name in ("to", "new_tensor")),
        *((torch, name, _redirected(getattr(torch, name))) for name in ("tensor", "as_tensor", "asarray")),
        (torch.Tensor, "_make_wrapper_subclass", staticmethod(_redirected(torch.Tensor._make_wrapper_subclass))),
        (context, "__init__", _redirected(context.__init__)),
        (torch.utils._triton, "has_triton", _always(True)),
    ]
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)


def _disguised(real: Any, of_meta: object, of_gpu: object) -> property:
    """An attribute of tensors by which a launcher could tell that it is not on a GPU, and take another branch."""

    def get(tensor: torch.Tensor) -> Any:
        value = real.__get__(tensor)
        return (
            of_gpu if value == of_meta and not sys._getframe(1).f_code.co_filename.startswith(_KNOW_BETTER) else value
        )

    return property(get)


def _named_as_cuda(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return result.replace(".meta.", ".cuda.") if isinstance(result, str) else result

    return call


def _redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_redirect, args), **{name: _redirect(value) for name, value in kwargs.items()})

    return call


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
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # a subclass goes first, and what it does comes back here
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = _redirect(kwargs["device"])
        if (key := _python_body(op)) and not any(isinstance(arg, torch.Tensor) and arg.is_cpu for arg in args[:1]):
            with self:
                return op.redispatch(torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)), *args, **kwargs)
        if op.overloadpacket in (aten.item, aten.is_nonzero, aten.to):  # they arrive whole from inside a custom op
            with self:
                return op.decompose(*args, **kwargs)
        if _needs_values(op, kwargs) and args[0].is_meta:
            return _answer(op, args, kwargs, self._given(), self.guess)
        return op(*args, **kwargs)

    def _given(self) -> int | list[int] | None:
        """The caller's value for the line that is reading. Without one, the line is noted."""
        self.reads += 1
        if self.reads > _MOST_READS:
            raise RuntimeError("the function keeps reading tensors' values, which the checker does not have")
        frame = inspect.currentframe()
        while frame and frame.f_back and frame.f_code.co_filename.startswith(_OWN_CODE):
            frame = frame.f_back
        assert frame is not None
        file, line = frame.f_code.co_filename, frame.f_lineno
        for place, value in self.recording.settings.values.items():
            if place[1] == line and (os.sep + file).endswith(os.sep + place[0]):
                self.recording.answered.add(place)
                return value
        self.recording.host_reads[file, line] = None
        return None


def _python_body(op: Any) -> str | None:
    """The key that reaches a custom op's body in Python: the GPU's, or if that is in C++ the one for sizes alone."""
    if op.namespace in ("aten", "prims"):
        return None
    name = op.name().replace("::", "/")
    keys = {"CUDA": "CUDA", "CompositeExplicitAutograd": "CUDA", "Meta": "Meta"}
    return next((key for registered, key in keys.items() if f"{name}/{registered}" in torch.library._impls), None)


def _needs_values(op: Any, kwargs: dict[str, Any]) -> bool:
    if op is aten._to_copy.default:
        return bool(kwargs.get("device") == torch.device("cpu"))
    return op in (aten._local_scalar_dense.default, aten.nonzero.default, aten.bincount.default)


def _answer(op: Any, args: Any, kwargs: dict[str, Any], given: int | list[int] | None, guess: int) -> Any:
    """The result of an operation that needs a tensor's values: by those given, or else as if they were all `guess`."""
    tensor = args[0]
    if op in (aten.nonzero.default, aten.bincount.default):
        if isinstance(given, list):
            raise ValueError(f"the value for `{op.overloadpacket.__name__}` is a list, but must be its result's length")
        if op is aten.nonzero.default:
            length = tensor.numel() // guess if given is None else given
            return tensor.new_empty((length, tensor.dim()), dtype=torch.int64)
        weights = args[1] if len(args) > 1 else None
        bins = args[2] if len(args) > 2 and args[2] else guess + 1  # `minlength` is nearly always the number of bins
        dtype = torch.int64 if weights is None else weights.dtype
        return tensor.new_empty(bins if given is None else given, dtype=dtype)
    if given is None:
        values = torch.tensor(guess == 1 if tensor.dtype == torch.bool else guess, device="cpu").to(tensor.dtype)
    elif isinstance(given, list) and len(given) != tensor.numel():
        raise ValueError(f"{len(given)} values were given for this line, but it reads {tensor.numel()}")
    else:
        values = torch.tensor(given, dtype=tensor.dtype, device="cpu")  # which refuses a number that does not fit
    if op is aten._local_scalar_dense.default:
        return values.item()
    values = values.to(kwargs.get("dtype") or tensor.dtype)
    return values.view(tensor.shape) if values.dim() else values.expand(tensor.shape)
