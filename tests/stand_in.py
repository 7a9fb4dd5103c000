"""Stands in for a GPU and for Triton's compiler, so that CPU tensors take the kernels' path and launch nothing.

`install` cannot be undone, so `run` calls a function in a process of its own.
"""

import threading
import weakref

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

import anymoe.catalog.operators
import ranks
from anymoe import kernels
from anymoe.check.triton_internals import _Driver
from anymoe.targets import TARGETS

compiled, launches = [], []  # kernels; and each launch as (kernel, grid, stream, arguments)
listeners = [launches.append]


class Kernel:
    function = packed_metadata = None
    module = "loaded"

    def __init__(self, source):
        self.name, self.ahead = source.fn.__name__, threading.current_thread() is not threading.main_thread()
        self.constants = [parameter.is_constexpr for parameter in source.fn.params]

    def __getitem__(self, grid):
        """There is nothing to load."""

    def launch_metadata(self, *_):
        return None

    def run(self, x, y, z, stream, *rest):
        arguments = [plain(value) for value, constant in zip(rest[5:], self.constants, strict=True) if not constant]
        for listen in listeners:
            listen((self, (x, y, z), stream, arguments))


def plain(argument):
    """With addresses for tensors, as Triton's launcher takes them."""
    if isinstance(argument, tuple):
        return tuple(map(plain, argument))
    if hasattr(argument, "block_shape"):
        return argument.base.data_ptr(), (*argument.shape, *argument.strides, *argument.block_shape), argument.padding
    if isinstance(argument, torch.Tensor):
        return argument.untyped_storage().data_ptr() + argument.storage_offset() * argument.itemsize
    return argument


class Driver(_Driver):
    """Each thread has a current device and stream."""

    current = threading.local()

    def get_current_device(self):
        return getattr(self.current, "device", 0)

    def set_current_device(self, device):
        self.current.device = device

    def get_current_stream(self, device):
        return device, getattr(self.current, "stream", 0)


def install(target="sm_90", fails=lambda kernel: False):
    def compile(source, **_):
        if fails(kernel := Kernel(source)):
            raise RuntimeError(f"{kernel.name} does not compile")
        compiled.append(kernel)
        return kernel

    triton.runtime.driver.set_active(driver := Driver(TARGETS[target]))
    triton.compile = triton.compiler.compile = compile
    anymoe.ops.backend.backend_for = lambda device: kernels
    anymoe.catalog.loopback.backend_for = anymoe.ops.quantize.backend_for = anymoe.ops.backend.backend_for
    return driver


def run(function, *arguments):
    return ranks.run(1, function, *arguments, fresh=True)[0]


class Trace(TorchDispatchMode):
    """Launches and PyTorch's writes, each address as (nth buffer used, its bytes, offset); and the most bytes held."""

    def __init__(self, arguments):
        super().__init__()
        self.alive, self.numbers, self.events, self.peak = weakref.WeakSet(), weakref.WeakKeyDictionary(), [], 0
        self.count = 0
        for tensor in filter(torch.is_tensor, arguments):
            self.alive.add(tensor.untyped_storage())
            self.locate(plain(tensor))

    def locate(self, value):
        if isinstance(value, (tuple, list)):
            return [self.locate(part) for part in value]
        if torch.is_tensor(value):
            strides = [stride for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1]
            return value.shape, value.dtype, *((self.locate(plain(value)), strides) if value.numel() else ())
        for storage in self.alive if type(value) is int else ():
            if 0 <= value - storage.data_ptr() < storage.nbytes():
                if storage not in self.numbers:
                    self.numbers[storage] = self.count = self.count + 1
                return self.numbers[storage], storage.nbytes(), value - storage.data_ptr()
        return value

    def note(self, event):
        self.events.append(self.locate(event))
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))

    def __enter__(self):
        listeners.append(self.note)
        return super().__enter__()

    def __exit__(self, *error):
        listeners.remove(self.note)
        return super().__exit__(*error)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if torch.is_tensor(result):
            self.alive.add(result.untyped_storage())
        if op._schema.is_mutable:
            self.note((op.overloadpacket.__name__, result, *args))
        elif op.overloadpacket.__name__ in ("clone", "new_zeros"):  # which a plan spells as an allocation and a write
            self.note(("zero_", result, result) if "zeros" in op.name() else ("copy_", result, result, args[0]))
        return result
