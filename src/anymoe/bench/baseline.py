"""Our operators as one would write them on PyTorch's own."""

import functools
import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from anymoe.activation import Activation, find_activation
from anymoe.catalog import loopback
from anymoe.catalog.operators import Call
from anymoe.formats import Packed
from anymoe.ops import backend, plain
from anymoe.ops.arguments import as_epilogue
from anymoe.ops.experts.api import experts
from anymoe.ops.grouped_mm import grouped_mm
from anymoe.ops.linear import packed_linear
from anymoe.ops.norm import add_rms_norm, rms_norm


def pytorch_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: str | Activation = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    weight_input: bool = False,
) -> Tensor:
    """`anymoe.experts`, for valid ids."""
    chosen, order = ids.flatten().sort()
    ends = torch.searchsorted(chosen, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))

    def project(rows: Tensor, stack: Tensor, bias: Tensor | None) -> Tensor:
        rows = F.grouped_mm(rows, stack.mT, offs=ends)
        return rows if bias is None else rows + bias.float()[chosen].to(rows.dtype)  # sums its gradient in fp32

    rows = x[order // ids.shape[1]]
    if weight_input:
        rows = (rows * weights.flatten()[order, None]).to(x.dtype)
    epilogue = as_epilogue(find_activation(activation), interleaved)
    rows = plain.activate(project(rows, gate_up, gate_up_bias), epilogue)
    rows = project(rows, down, down_bias)[inverse].unflatten(0, ids.shape)
    return (rows if weight_input else rows * weights[:, :, None]).sum(1).to(x.dtype)


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _rms_norm(total := x + residual, weight), total


_NATIVE: dict[Callable[..., Any], Callable[..., Any]] = {
    experts: pytorch_experts,
    grouped_mm: lambda a, b, offs: F.grouped_mm(a, b, offs=offs),
    packed_linear: lambda x, weight: F.linear(x, weight[0]),
    rms_norm: _rms_norm,
    add_rms_norm: _add_rms_norm,
}


def pytorch_call(call: Call) -> Call | None:
    """The same call on PyTorch's own operators, if they can make it. It is in 16 bits, with its weights unpacked."""
    keywords = {name: value for name, value in call.keywords.items() if name != "precision"}
    function = _NATIVE.get(call.func)
    if function is None or not keywords.keys() <= inspect.signature(function).parameters.keys():
        return None
    if not isinstance(keywords.get("activation", ""), str | Activation):
        return None
    arguments = [value.unpack(call.args[0].dtype) if isinstance(value, Packed) else value for value in call.args]
    return functools.partial(function, *arguments, **keywords)


def _always_plain(device: torch.device) -> Any:
    return plain


def on_plain_path(work: Callable[[], Any]) -> Callable[[], Any]:
    """`work`, with the path in plain PyTorch where it would take the kernels."""

    def plainly() -> Any:
        backend.forget_plans()
        with (
            mock.patch.object(backend, "backend_for", _always_plain),
            mock.patch.object(loopback, "backend_for", _always_plain),
        ):
            return work()

    return plainly
