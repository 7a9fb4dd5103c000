"""Records the launches of a file that `torch.compile` wrote, by running its `call` on meta tensors."""

import ast
import runpy
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch._dynamo.testing
import torch._inductor.utils
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import GridExpr

from anymoe.check.recording import Launch, Recording
from anymoe.check.torch_internals import DEVICE
from anymoe.check.triton_internals import bind, inductor_variant


class _Kernel:
    """Stands for Inductor's autotuner, from which it takes the configs."""

    def __init__(self, tuner: Any, recording: Recording) -> None:
        self.tuner, self.recording, self.launched = tuner, recording, False
        debug = tuner.inductor_meta.get("assert_indirect_indexing", True) and recording.target.backend == "cuda"
        self.variants = [
            inductor_variant(tuner.fn, tuner.triton_meta, x, debug, recording.target) for x in tuner.configs
        ]

    def run(self, *args: Any, stream: object = None, **kwargs: Any) -> None:
        function, meta, launches = self.tuner.fn, self.tuner.inductor_meta, []
        for config, variant in zip(self.tuner.configs, self.variants, strict=True):
            tuned = {*config.kwargs, "num_warps", "num_stages"}
            names = [name for name in function.arg_names if name not in tuned]
            extra = meta.get("extra_launcher_args", [])
            if len(names) + len(extra) > len(args):  # the call leaves out the constants of a user's own kernel
                signature = self.tuner.triton_meta["signature"]
                declared = {parameter.name for parameter in function.params if parameter.is_constexpr}
                names = [name for name in names if name in signature and name not in declared]
            named = dict(zip([*names, *extra], args, strict=True)) | kwargs
            grid = GridExpr.from_meta(meta, config).eval_slow(named)
            launches.append(Launch(variant, tuple(grid), bind(variant, named)))
        self.recording.add(*launches)
        self.launched = True


def record_generated(file: str, recording: Recording) -> None:
    """Runs the file's code, as importing it would."""
    kernels: list[_Kernel] = []
    strings = (node for node in ast.walk(ast.parse(Path(file).read_bytes())) if isinstance(node, ast.Constant))
    first_lines = {node.value: node.lineno for node in strings}

    def define(_: AsyncCompile, name: str, source: str, *__: Any, **___: Any) -> _Kernel:
        with tempfile.NamedTemporaryFile("w", suffix=".py", delete=False) as copy:  # Triton reads kernels from files
            copy.write("\n" * (first_lines.get(source, 1) - 1) + source)  # on the lines that they came from
        recording.origins[copy.name] = file
        scope: dict[str, Any] = {"__name__": name, "__file__": copy.name}
        exec(compile(Path(copy.name).read_text(), copy.name, "exec"), scope)
        kernels.append(_Kernel(scope[name], recording))
        return kernels[-1]

    def allocate(size: Any, stride: Any, dtype: torch.dtype = torch.float32, **_: Any) -> torch.Tensor:
        return torch.empty_strided(size, stride, dtype=dtype, device=DEVICE)

    def nothing(*_: Any, **__: Any) -> None:
        """Replaces what would set up a GPU, or run on the CPU."""

    patches = [
        (AsyncCompile, "triton", define),
        (AsyncCompile, "cpp_pybinding", lambda *_, **__: nothing),
        (AsyncCompile, "wait", nothing),
        (triton_helpers, "set_driver_to_gpu", nothing),
        (triton_helpers, "set_driver_to_cpu", nothing),
        (torch._C, "_cuda_getCurrentRawStream", nothing),
        (torch._C._dynamo.guards, "_empty_strided_cuda", allocate),
        (torch._C._dynamo.guards, "_empty_strided_cpu", allocate),
        (torch._dynamo.testing, "rand_strided", allocate),
        (torch._inductor.utils, "print_performance", lambda function, *_, **__: function()),
    ]
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)
    try:
        module = runpy.run_path(file)
        if "get_args" in module:
            module["call"](module["get_args"]())
        elif "benchmark_compiled_module" in module:
            module["benchmark_compiled_module"]()
    finally:
        for kernel in kernels:
            if not kernel.launched:
                recording.add(*map(Launch, kernel.variants))
