"""Every use of Triton's private interfaces: a stand-in driver, the hooks that record launches, and the compiler.

The hooks are never undone. They are installed in a process that ends with its target's check.
"""

import contextlib
import io
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime import Autotuner, JITFunction
from triton.runtime.cache import triton_key
from triton.runtime.errors import OutOfResources, PTXASError

from anymoe.check.compiled import Compiled, Failure
from anymoe.check.forks import run_forked
from anymoe.check.overflow import Buffer, Place
from anymoe.check.recording import Launch, Parameter, Recording, Variant
from anymoe.targets import Target

_compile = triton.compile
_STAGES = re.compile(r"(^|_)(num_?|n)?stages$", re.IGNORECASE)


def warm_up() -> None:
    """Hashes Triton's installation once, instead of in every forked compiler."""
    triton_key()


def _gpu_target(target: Target) -> GPUTarget:
    return GPUTarget(target.backend, target.arch, target.warp_size)


def compile_variant(variant: Variant, target: Target, stages: int | None = None) -> Compiled | Failure:
    """Compiles a variant, if `stages` is given with no more pipeline stages than that. Call it in a fork."""
    if variant.refusal:
        return Failure(variant.refusal)
    source, options = variant.source, variant.options
    if stages is not None:
        fewer = {name: min(count, stages) for name, count in variant.stages.items()}
        constants = {(source.fn.arg_names.index(x),): fewer[x] for x in fewer if x in source.fn.arg_names}
        source = type(source)(source.fn, source.signature, source.constants | constants, source.attrs)
        options = options | {"num_stages": fewer["num_stages"]}
    triton.knobs.nvidia.dump_ptxas_log = triton.knobs.compilation.always_compile = True  # the cache keeps no log
    try:
        with contextlib.redirect_stdout(io.StringIO()) as log:
            kernel = _compile(source, target=_gpu_target(target), options=options)
    except Exception as error:
        return _failure(error)
    asm, metadata = kernel.asm, kernel.metadata._asdict()
    texts = asm["source"], asm["ttgir"], asm.get("amdgcn") or asm["ptx"]
    memory = metadata["shared"], metadata.get("tmem_size") or 0
    return Compiled(*texts, *memory, *_registers(asm, log.getvalue()), metadata)


def translate_variant(variant: Variant, target: Target) -> Compiled | Failure:
    """Runs the front end alone, which takes milliseconds and gives all that the overflow analysis reads."""
    if variant.refusal:
        return Failure(variant.refusal)
    gpu, context = _gpu_target(target), ir.context()
    backend = make_backend(gpu)
    ir.load_dialects(context)
    backend.load_dialects(context)
    try:
        options = backend.parse_options(variant.options)
        hooks = backend.get_codegen_implementation(options), backend.get_module_map()
        return Compiled(str(variant.source.make_ir(gpu, options, *hooks, context)))
    except Exception as error:
        return _failure(error)


def _failure(error: Exception) -> Failure:
    return Failure(_cause(error), isinstance(error, OutOfResources | CompileTimeAssertionFailure | PTXASError))


def _cause(error: BaseException) -> str:
    """The innermost error. Those around it only name the calls that led there."""
    excerpt = ""
    while True:
        if isinstance(error, CompilationError) and error.src and hasattr(error.node, "lineno"):
            excerpt += "\n    " + error.src.splitlines()[error.node.lineno - 1].strip()
        if not isinstance(error, CompilationError) or error.__cause__ is None:
            break
        error = error.__cause__
    if isinstance(error, CompileTimeAssertionFailure):
        return f"A static assertion failed. {error.error_message}".strip() + excerpt
    if isinstance(error, CompilationError):
        return f"{error.error_message}{excerpt}"
    text = re.sub(r"ptxas \S+\.ptx, line \d+; ", "", str(error).partition("Repro command")[0])  # temporary files
    return f"{type(error).__name__}: {text.strip()[:2000]}{excerpt}"


def _registers(assembly: dict[str, Any], log: str) -> tuple[int, int]:
    """The registers that a thread uses, and the bytes that it spills. A stack frame alone is no spill."""

    def most(pattern: str, text: str) -> int:
        return max(map(int, re.findall(pattern, text)), default=0)

    if text := assembly.get("amdgcn"):
        return most(r"\.vgpr_count: *(\d+)", text), 4 * most(r"\.vgpr_spill_count: *(\d+)", text)
    return most(r"Used (\d+) registers", log), most(r"(\d+) bytes spill stores", log)


def make_variant(source: Any, options: dict[str, Any], target: Target) -> Variant:
    function = source.fn
    options = {**options, "num_stages": make_backend(_gpu_target(target)).parse_options(options).num_stages}
    named = {function.arg_names[path[0]]: value for path, value in source.constants.items() if len(path) == 1}
    numbers = {name: getattr(value, "value", value) for name, value in named.items()}
    numbers = {p.name: numbers[p.name] for p in function.params if p.is_constexpr and type(numbers.get(p.name)) is int}
    numbers |= {name: options[name] for name in ("num_warps", "num_stages") if name in options}
    stages = {name: value for name, value in numbers.items() if _STAGES.search(name)}
    config = ", ".join(f"{name}={value}" for name, value in numbers.items())
    variant = Variant(function.__name__, _place(function), config, stages, source, options)
    with contextlib.suppress(Exception):  # the compiler will report it
        variant.key = variant.name, variant.place, source.hash(), str(options)
    return variant


def inductor_variant(function: Any, meta: dict[str, Any], config: Any, debug: bool, target: Target) -> Variant:
    """What Inductor compiles for one config of a kernel with this `triton_meta`."""
    settings = {"num_warps": config.num_warps, "num_stages": config.num_stages, **config.kwargs}
    constants = meta["constants"] | {name: value for name, value in settings.items() if name in function.arg_names}
    options = {name: value for name, value in meta.items() if name in ("enable_fp_fusion", "launch_cooperative_grid")}
    options |= settings | {"debug": debug, "sanitize_overflow": False}
    return make_variant(ASTSource(function, meta["signature"], constants, meta["configs"][0]), options, target)


def _place(function: JITFunction) -> Place:
    before = next(index for index, line in enumerate(function.raw_src) if line.lstrip().startswith("def "))
    return function.fn.__code__.co_filename, function.starting_line_number + before


def bind(variant: Variant, arguments: dict[str, Any]) -> tuple[Parameter, ...]:
    """A launch's arguments, flattened into the parameters of the kernel's IR."""
    source = variant.source

    def flatten(path: tuple[int, ...], name: str, kind: Any, value: Any) -> Iterator[Parameter]:
        if kind == "constexpr" or path in source.constants:
            return
        if isinstance(kind, tuple):
            for index, part in enumerate(kind):
                yield from flatten((*path, index), f"{name}[{index}]", part, value[index])
        elif kind.startswith("tensordesc"):
            yield Parameter(name, kind, None, _irregular(value))
            yield from (Parameter(f"{name}.shape[{i}]", "i32", int(x)) for i, x in enumerate(value.shape))
            yield from (Parameter(f"{name}.strides[{i}]", "i64", int(x)) for i, x in enumerate(value.strides))
        elif kind.startswith("*"):
            tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)  # `triton.reinterpret`
            yield Parameter(name, kind, _buffer(name, tensor) if isinstance(tensor, torch.Tensor) else None)
        else:
            yield Parameter(name, kind, int(value) if kind[0] in "iu" and hasattr(value, "__index__") else None)

    return tuple(
        parameter
        for index, name in enumerate(source.fn.arg_names)
        for parameter in flatten((index,), name, source.signature.get(name, "constexpr"), arguments.get(name))
    )


def _irregular(descriptor: Any) -> int | None:
    tensor, dense = descriptor.base, 1
    for stride, length in sorted(zip(descriptor.strides, descriptor.shape, strict=True)):
        if length > 1 and stride != dense:
            return (tensor if isinstance(tensor, torch.Tensor) else tensor.base).untyped_storage().nbytes()
        dense *= length
    return None


def _buffer(name: str, tensor: torch.Tensor) -> Buffer:
    size = tensor.element_size()
    axes = [(length, stride * size) for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if length > 1]
    span = size + sum((length - 1) * stride for length, stride in axes)
    room = tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * size
    return Buffer(name, size, tuple(stride for _, stride in axes), span, max(room, span))


class _Driver:
    """Answers for a GPU that is not there."""

    def __init__(self, target: Target) -> None:
        self.target, self.utils = target, self

    def get_current_target(self) -> GPUTarget:
        return _gpu_target(self.target)

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: int) -> None:
        """There is only one."""

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("meta")

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        return torch.cuda.get_device_capability(device)

    def get_benchmarker(self) -> Callable[..., Any]:
        return _call_once

    def get_device_properties(self, device: int) -> dict[str, Any]:
        return {
            "arch": self.target.arch,
            "max_shared_mem": self.target.shared_memory,
            "multiprocessor_count": self.target.processors,
            "max_num_regs": 65536,
            "max_threads_per_sm": 2048,
            "warpSize": self.target.warp_size,
        }


def _call_once(function: Callable[[], object], quantiles: Any = None, **_: Any) -> Any:
    function()
    return [1.0] * len(quantiles) if quantiles else 1.0


class _RefusedError(Exception):
    """Triton's back end rejects a launch's options."""


class _Kernel:
    """Stands for a compiled kernel. It is compiled on the spot only if the caller asks what it uses."""

    function = packed_metadata = None

    def __init__(self, variant: Variant, recording: Recording, record: Callable[[Launch], None]) -> None:
        self.variant, self.recording, self.record, self.name = variant, recording, record, variant.name

    def _init_handles(self) -> None:
        """There is nothing to load."""

    def launch_metadata(self, *_: Any) -> None:
        """It is for profilers."""

    def run(self, x: int, y: int, z: int, *rest: Any) -> None:
        arguments = rest[6:]  # after the stream, the function, two kinds of metadata and two hooks
        named = dict(zip(self.variant.source.fn.arg_names, arguments, strict=False))
        self.record(Launch(self.variant, (x.__index__(), y.__index__(), z.__index__()), bind(self.variant, named)))

    def __getitem__(self, grid: tuple[int, int, int]) -> Callable[..., None]:
        return lambda *arguments, stream=None: self.run(*grid, *[None] * 6, *arguments)

    @cached_property
    def _compiled(self) -> Compiled:
        def job() -> Iterator[Compiled | Failure]:
            yield compile_variant(self.variant, self.recording.target)

        [(_, outcome)] = run_forked([job], self.recording.settings.timeout)
        if outcome.results and isinstance(outcome.results[0], Compiled):
            return outcome.results[0]
        self.record(Launch(self.variant))
        raise RuntimeError(f"{self.name} did not compile")

    metadata = property(lambda self: SimpleNamespace(**self._compiled.metadata))
    n_regs = property(lambda self: self._compiled.registers)
    n_spills = property(lambda self: self._compiled.spilled // 4)


def intercept(recording: Recording) -> None:
    """Makes Triton record launches instead of making them. Its own binder still specialises the arguments."""
    run, pack, tune = JITFunction.run, JITFunction._pack_args, Autotuner.run
    variants: dict[object, Variant] = {}  # so that a kernel which is defined anew for each call is compiled once
    candidates: list[list[Launch]] = []  # of each autotuner that is running

    def record(launch: Launch) -> None:
        if candidates:
            candidates[0].append(launch)
        else:
            recording.add(launch)

    def compile_later(source: Any, target: Any = None, options: Any = None, **_: Any) -> _Kernel:
        variant = make_variant(source, dict(options or {}), recording.target)
        return _Kernel(variants.setdefault(variant.key or variant, variant), recording, record)

    def pack_or_refuse(self: JITFunction, *args: Any) -> Any:
        try:
            return pack(self, *args)
        except (KeyError, ValueError, AssertionError) as error:
            raise _RefusedError(error.args[0] if error.args else repr(error)) from error

    def run_or_refuse(self: JITFunction, *args: Any, **kwargs: Any) -> Any:
        try:
            return run(self, *args, **kwargs)
        except _RefusedError as error:
            record(Launch(Variant(self.__name__, _place(self), "", refusal=str(error))))

    def try_every_config(self: Autotuner, *args: Any, **kwargs: Any) -> Any:
        self.cache.clear()  # on a GPU any config may have won
        self.cache_results, self.do_bench = False, _call_once
        candidates.append([])
        try:
            return tune(self, *args, **kwargs)
        finally:
            recording.add(*candidates.pop())

    triton.runtime.driver.set_active(_Driver(recording.target))
    triton.compile = triton.compiler.compile = compile_later
    JITFunction.run, JITFunction._pack_args, Autotuner.run = run_or_refuse, pack_or_refuse, try_every_config
