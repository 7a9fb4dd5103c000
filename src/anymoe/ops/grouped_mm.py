"""`anymoe.grouped_mm`: one matrix product for each group of rows."""

from typing import Any

from torch import Tensor

from anymoe.operands import Batch
from anymoe.ops.arguments import FLOATS, INTEGERS, autocast, check_counts, check_precision, check_tensor
from anymoe.ops.backend import Backend
from anymoe.ops.custom import custom_op
from anymoe.ops.gemm import dialect, empty_weight_gradient, product, weight_gradient


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor, *, precision: str | None = None) -> Tensor:
    """`c[offs[g - 1]:offs[g]] = a[offs[g - 1]:offs[g]] @ b[g]`, for any sizes and strides.

    Args:
        a: [M,K].
        b: [G,K,N].
        offs: [G], the cumulative ends of the groups. Ends that fall or pass M are an error on the CPU. On a GPU, where
            reading them would stall the host, each is clamped between the end before it and M.
        precision: "fp8_rowwise" or "mxfp8" runs the product and both gradients' products in FP8.

    Returns:
        [M,N], zero past the last group.
    """
    return _grouped_mm(autocast(a), autocast(b), offs, check_precision(precision))


def _check(a: Tensor, b: Tensor, offs: Tensor, fp8: str) -> None:
    check_tensor("a", a, ("M", "K"), FLOATS)
    check_tensor("b", b, ("G", a.shape[1], "N"), (a.dtype,), a)
    check_tensor("offs", offs, (b.shape[0],), INTEGERS, a)
    check_counts("a", a.shape[0], "b", b.shape[0])


@custom_op("grouped_mm", _check)
def _grouped_mm(run: Backend, a: Batch, b: Tensor, offs: Tensor, fp8: str) -> Tensor:
    precision, groups = dialect(run, fp8), run.groups_from_ends(offs, a.shape[0])
    return run.zero_tail(product(run, a, b, groups, precision), groups.offsets)


@_grouped_mm.register_fake
def _(a: Tensor, b: Tensor, offs: Tensor, fp8: str) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[2])


@custom_op("grouped_mm_weight_gradient")
def _weight_gradient(run: Backend, a: Batch, grad: Batch, offs: Tensor, b: Tensor, fp8: str) -> Tensor:
    return weight_gradient(run, a, grad, run.groups_from_ends(offs, a.shape[0]), b, dialect(run, fp8))


@_weight_gradient.register_fake
def _(a: Tensor, grad: Tensor, offs: Tensor, b: Tensor, fp8: str) -> Tensor:
    return empty_weight_gradient(b)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, offs, ctx.fp8 = inputs
    ctx.save_for_backward(a if b.requires_grad else None, b, offs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (a, b, offs), (needs_a, needs_b, *_) = ctx.saved_tensors, ctx.needs_input_grad
    grad = grad.contiguous()  # the gradient of a sum has strides of 0, and a copy costs less than narrow loads
    grad_a = _grouped_mm(grad, b.mT, offs, ctx.fp8) if needs_a else None
    return grad_a, _weight_gradient(a, grad, offs, b, ctx.fp8) if needs_b else None, None, None


_grouped_mm.register_autograd(_backward, setup_context=_save)
