"""`anymoe.grouped_mm`: one matrix product for each group of rows."""

from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anymoe.ops.arguments import FLOATS, INTEGERS, autocast, check_counts, check_tensor
from anymoe.ops.backend import backend


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """`c[offs[g - 1]:offs[g]] = a[offs[g - 1]:offs[g]] @ b[g]`, for any sizes and strides.

    Args:
        a: [M,K].
        b: [G,K,N].
        offs: [G], the cumulative ends of the groups. Ends that fall or pass M are an error on the CPU. On a GPU, where
            reading them would stall the host, each is clamped between the end before it and M.

    Returns:
        [M,N], zero past the last group.
    """
    a, b = autocast(a), autocast(b)
    check_tensor("a", a, ("M", "K"), FLOATS)
    check_tensor("b", b, ("G", a.shape[1], "N"), (a.dtype,), a)
    check_tensor("offs", offs, (b.shape[0],), INTEGERS, a)
    check_counts("a", a.shape[0], "b", b.shape[0])
    return _grouped_mm(a, b, offs)


def _offsets(offs: Tensor, rows: int) -> Tensor:
    """int32 [G + 1], from 0, never falling and never past `rows`."""
    ends = offs.long().clamp(0, rows).cummax(0).values
    if offs.is_cpu and not torch.equal(ends, offs.long()):
        group = int((ends != offs.long()).nonzero()[0])
        least = int(ends[group - 1]) if group else 0
        raise ValueError(f"offs[{group}] is {offs[group].item()}, but must be a cumulative end from {least} to {rows}")
    return F.pad(ends.int(), (1, 0))


def _is_transposed(b: Tensor) -> bool:
    return b.stride(1) < b.stride(2)


def weight_gradient(run: ModuleType, a: Tensor, grad: Tensor, offsets: Tensor, b: Tensor) -> Tensor:
    """The gradient of b in a grouped `a @ b`. It has b's memory order, which spares autograd a copy."""
    return run.ragged_reduction(grad, a, offsets).mT if _is_transposed(b) else run.ragged_reduction(a, grad, offsets)


def empty_weight_gradient(b: Tensor) -> Tensor:
    """The fake form of `weight_gradient`."""
    return b.new_empty(b.mT.shape).mT if _is_transposed(b) else b.new_empty(b.shape)


@torch.library.custom_op("anymoe::grouped_mm", mutates_args=())
def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    with backend(a) as run:
        offsets = _offsets(offs, len(a))
        return run.zero_tail(run.ragged_rows(a, b, offsets), offsets)


@_grouped_mm.register_fake
def _(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[2])


@torch.library.custom_op("anymoe::grouped_mm_weight_gradient", mutates_args=())
def _weight_gradient(a: Tensor, grad: Tensor, offs: Tensor, b: Tensor) -> Tensor:
    with backend(a) as run:
        return weight_gradient(run, a, grad, _offsets(offs, len(a)), b)


@_weight_gradient.register_fake
def _(a: Tensor, grad: Tensor, offs: Tensor, b: Tensor) -> Tensor:
    return empty_weight_gradient(b)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
    a, b, offs = inputs
    ctx.save_for_backward(a if b.requires_grad else None, b, offs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, offs), (needs_a, needs_b, _) = ctx.saved_tensors, ctx.needs_input_grad
    grad = grad.contiguous()  # the gradient of a sum has strides of 0, and a copy costs less than narrow loads
    grad_a = _grouped_mm(grad, b.mT, offs) if needs_a else None
    return grad_a, _weight_gradient(a, grad, offs, b) if needs_b else None, None


_grouped_mm.register_autograd(_backward, setup_context=_save)
