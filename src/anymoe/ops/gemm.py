"""The grouped products in a step's precision. `fp8` is the device's FP8 type, `MX`, or None for no rounding."""

from typing import Any

import torch
from torch import Tensor

from anymoe.activation import IDENTITY, Epilogue
from anymoe.formats.codes import Stack
from anymoe.operands import MX, Groups, LowRank, Microscaled, Operand, Rows, Scaled, Shuffled
from anymoe.ops.backend import Backend

Fp8 = torch.dtype | None


def dialect(run: Backend, fp8: str) -> Fp8:
    """A GPU without FP8 refuses it here, so a step asks before it launches anything."""
    if fp8 == "mxfp8":
        run.check_mxfp8()
        return MX
    return run.fp8_dtypes()[0] if fp8 else None


def product(
    run: Backend,
    a: Operand | Shuffled | Microscaled,
    b: Stack,
    groups: Groups,
    fp8: Fp8,
    bias: Tensor | None = None,
    epilogue: Epilogue = IDENTITY,
    c: Tensor | None = None,
    term: LowRank | None = None,
    reader: Stack | None = None,
) -> Any:
    """`ragged_rows` of a [M,K], which may be quantized already, and b [G,K,N].

    Given the stack that will multiply the result, a packed product may return that `Shuffled`, and one in MXFP8
    returns it `Microscaled`.
    """
    term = term if term is not None and term.rows.shape[1] else None
    if not isinstance(b, Tensor):
        return run.packed_rows(a, b, groups, bias, epilogue, c, term, reader)
    if not fp8:
        return run.ragged_rows(a, b, groups, bias, epilogue, c, term)
    if fp8 == MX:
        a = a if isinstance(a, Microscaled) else run.mx_quantize(a, groups, True, False)
        return run.mx_rows(a, b, groups, bias, epilogue, c, term, quantizes=reader is not None)
    a = a if isinstance(a, Scaled) else run.quantize_rows(a, fp8)
    return run.ragged_rows(a, _quantized(run, b, fp8), groups, bias, epilogue, c, term)


def _quantized(run: Backend, b: Tensor, fp8: torch.dtype) -> Scaled:
    """Contiguous along K, with scales [G,N]."""
    if not _is_transposed(b):
        return run.quantize_stack(b, fp8)
    G, _, N = b.shape
    q, scales, _ = run.quantize_rows(b.mT.flatten(0, 1), fp8)
    return Scaled(q.unflatten(0, (G, N)).mT, scales.unflatten(0, (G, N)), b.dtype)


def weight_gradient(
    run: Backend, left: Rows | Microscaled, right: Rows | Microscaled, groups: Groups, weight: Tensor, fp8: Fp8 = None
) -> Tensor:
    """Each group's `left.T @ right`, in the memory order of its `weight`, which spares autograd a copy."""
    a, b = (right, left) if _is_transposed(weight) else (left, right)
    if fp8 == MX:
        a, b = (x if isinstance(x, Microscaled) else run.mx_quantize(x, groups, False, True) for x in (a, b))
        c = run.mx_reduction(a, b, groups)
    else:
        c = run.ragged_reduction_fp8(a, b, groups, fp8) if fp8 else run.ragged_reduction(a, b, groups)
    return c.mT if _is_transposed(weight) else c


def empty_weight_gradient(b: Tensor) -> Tensor:
    """The fake form of `weight_gradient`."""
    return b.new_empty(b.mT.shape).mT if _is_transposed(b) else b.new_empty(b.shape)


def _is_transposed(b: Tensor) -> bool:
    return b.stride(1) < b.stride(2)
