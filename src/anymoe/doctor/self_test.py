"""Every operator at a small shape, forward and backward: bf16 on the device against the PyTorch path in fp32."""

import copy
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anymoe.catalog.operators import OPERATORS, Call, Operator
from anymoe.doctor.report import Report, summary
from anymoe.private.torch import tree_leaves
from anymoe.shapes import Shape

_SHAPE, _TOKENS = Shape(hidden=256, intermediate=128, experts=4, top_k=2), 96
_TOLERANCE, _FP8_TOLERANCE = 0.03, 0.15  # of a row's size
_REMEDIES = {  # by a phrase of the error
    "no kernel image": "This PyTorch has no code for this GPU. Install a newer build: Blackwell needs CUDA 12.8 or up.",
    "out of memory": "Free some of the GPU's memory, and run this again.",
    "C compiler": "Triton builds its launcher at run time. Install gcc or clang, or set CC.",
    "non-zero exit status": "Triton builds its launcher at run time. Install Python's headers (python3-dev) and gcc.",
    "libcuda": "Triton needs the driver's libcuda.so.1. Set TRITON_LIBCUDA_PATH to its folder.",
    "Permission denied": "Triton needs a cache that it can write to. Set TRITON_CACHE_DIR.",
    "": "Do not use these operators here. Try the Triton that comes with your PyTorch, and if the fault stays, report "
    "it with the output of `anymoe doctor --json`.",
}


def add_self_test(report: Report, device: torch.device, progress: Callable[[str], None]) -> None:
    if os.environ.get("TRITON_INTERPRET") == "1":  # a fault already, and it leaves no PyTorch path to compare with
        return
    results = report.self_test[str(device)] = {}
    causes = {}
    for name, operator in OPERATORS.items():
        progress(f"testing {name} on {device}")
        try:
            with torch.accelerator.device_index(device.index):
                results[name] = examine_operator(operator, device)
        except Exception as error:
            results[name], causes[name] = f"failed: {summary(error)}", str(error)
    add_faults(report, device, causes)


def add_faults(report: Report, device: torch.device, causes: dict[str, str]) -> None:
    """One for each remedy. `causes` has the whole error of each operator that failed."""
    failed: dict[str, list[str]] = {}
    for name, cause in causes.items():
        failed.setdefault(next(text for phrase, text in _REMEDIES.items() if phrase in cause), []).append(name)
    for remedy, names in failed.items():
        report.fault(f"{', '.join(names)} on {device} {report.self_test[str(device)][names[0]]}", remedy)


def refusal(operator: Operator, device: torch.device) -> str | None:
    if device.type == "cpu":
        return None
    from anymoe.kernels.device import current_target

    return (reason := operator.refuses(current_target())) and f"not applicable: {reason}"


def examine_operator(operator: Operator, device: torch.device) -> str:
    """Says "ok" or "not applicable: ...", or raises."""
    if cause := refusal(operator, device):
        return cause
    torch.manual_seed(0)
    call = operator.build(_SHAPE, _TOKENS, torch.bfloat16, device)
    got = _results(call, lambda value: value)
    dialect = {"dtype": got[0].dtype} if got[0].itemsize == 1 else {}  # a quantizer's default depends on the device
    expected = _results(call, _for_reference, **dialect)
    tolerance = _FP8_TOLERANCE if call.keywords.get("precision") else _TOLERANCE
    for ours, theirs in zip(got, expected, strict=True):
        if not theirs.is_floating_point():
            if not torch.equal(ours.cpu(), theirs):
                raise ArithmeticError("its integers differ from the PyTorch path's")
            continue
        ours, theirs = ours.cpu().double(), theirs.double()
        size = theirs.norm(dim=-1)
        error = ((ours - theirs).norm(dim=-1) / (size + size.square().mean().sqrt() + 1e-30)).max()
        if not error <= tolerance:
            raise ArithmeticError(f"a row differs by {error:.0%} from the PyTorch path's")
    return "ok"


def _for_reference(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_for_reference, value))
    if isinstance(value, Tensor):
        dtype = torch.float32 if value.dtype == torch.bfloat16 else value.dtype
        return value.detach().to("cpu", dtype).requires_grad_(value.requires_grad)
    return copy.deepcopy(value).cpu() if isinstance(value, torch.nn.Module) else value


def _results(call: Call, convert: Callable[[Any], Any], **more: Any) -> list[Tensor]:
    """The outputs, then the gradients."""
    arguments, keywords = [*map(convert, call.args)], {name: convert(value) for name, value in call.keywords.items()}
    outputs = call.func(*arguments, **keywords, **more)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    leaves = [
        value for value in tree_leaves((arguments, keywords)) if isinstance(value, Tensor) and value.requires_grad
    ]
    roots, generator = [output for output in outputs if output.requires_grad], torch.Generator().manual_seed(1)
    upstream = [torch.randn(root.shape, generator=generator).bfloat16().to(root) for root in roots]
    return [*(output.detach() for output in outputs), *(torch.autograd.grad(roots, leaves, upstream) if roots else ())]
