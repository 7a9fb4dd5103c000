"""`anymoe.fp8`: quantizing, and the grouped product of quantized operands. None of it is differentiable.

The operators pass FP8 values as bytes, since much of PyTorch's tooling does arithmetic on what it is given.
"""

from typing import Any

import torch
from torch import Tensor

from anymoe.operands import DIALECTS, Batch, Scaled
from anymoe.ops.arguments import FLOATS, INTEGERS, check_counts, check_integers, check_tensor
from anymoe.ops.backend import Backend, backend_for
from anymoe.ops.custom import custom_op


def quantize_rows(x: Tensor, *, dtype: torch.dtype | None = None, power_of_two: bool = False) -> tuple[Tensor, Tensor]:
    """FP8 with one scale for each row: `x ~ q * scales[..., None]`.

    Args:
        x: [..., K].
        dtype: an e4m3 type; by default the device's.
        power_of_two: round the scales up to powers of two.

    Returns:
        A contiguous q like x, and fp32 scales [...].
    """
    check_tensor("x", x, ["N"] * max(getattr(x, "ndim", 1), 1), FLOATS)
    dtype = _dialect("dtype", dtype, x.device)
    scales, q = _quantize_rows(x.detach().reshape(x.shape[:-1].numel(), x.shape[-1]), dtype, power_of_two)
    return q.view(dtype).view(x.shape), scales.view(x.shape[:-1])


def quantize_groups(
    x: Tensor, offs: Tensor, *, dim: int, dtype: torch.dtype | None = None, power_of_two: bool = False
) -> tuple[Tensor, Tensor]:
    """FP8 with one scale for each group along `dim` and each index of the other dimension: `x ~ q * scale`.

    Args:
        x: 2-D.
        offs: [G], the cumulative ends of the groups, as for `anymoe.grouped_mm`.
        dim: the dimension that `offs` cuts.
        dtype: an e4m3 type; by default the device's.
        power_of_two: round the scales up to powers of two.

    Returns:
        q like x, contiguous along `dim` and zero past the last group, and fp32 scales [G, other dimension].
    """
    check_tensor("x", x, ("M", "N"), FLOATS)
    check_tensor("offs", offs, ("G",), INTEGERS, x)
    check_integers(dim=dim)
    if dim not in (0, 1, -2, -1):
        raise ValueError(f"dim is {dim!r}, but must be 0 or 1")
    check_counts("x", x.shape[dim], "offs", offs.shape[0])
    dtype = _dialect("dtype", dtype, x.device)
    scales, q = _quantize_groups(x.detach().movedim(dim, 0), offs, dtype, power_of_two)
    return q.view(dtype).movedim(1, dim), scales


def scaled_grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor, a_scales: Tensor, b_scales: Tensor, *, out_dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """`anymoe.grouped_mm` of `a * a_scales[:, None]` and `b * b_scales[:, None, :]`, for FP8 a and b.

    Args:
        a: [M,K], in the device's e4m3 type.
        b: [G,K,N], in the same. It is copied unless it is contiguous along K.
        offs: [G], the cumulative ends of the groups.
        a_scales: fp32 [M].
        b_scales: fp32 [G,N].
        out_dtype: that of the result, which is [M,N] and zero past the last group.
    """
    check_tensor("a", a, ("M", "K"), tuple(DIALECTS.values()))
    check_tensor("b", b, ("G", a.shape[1], "N"), (a.dtype,), a)
    check_tensor("offs", offs, (b.shape[0],), INTEGERS, a)
    check_tensor("a_scales", a_scales, (a.shape[0],), (torch.float32,), a)
    check_tensor("b_scales", b_scales, (b.shape[0], b.shape[2]), (torch.float32,), a)
    check_counts("a", a.shape[0], "b", b.shape[0])
    if out_dtype not in FLOATS:
        raise TypeError(f"out_dtype is {out_dtype}, but must be {' or '.join(map(str, FLOATS))}")
    fp8 = _dialect("a's dtype", a.dtype, a.device)
    a, b = a.detach().view(torch.uint8), b.detach().view(torch.uint8)
    return _scaled_grouped_mm(a, b, offs, a_scales.detach(), b_scales.detach(), fp8, out_dtype)


@torch.compiler.assume_constant_result
def device_dialects(device: torch.device) -> tuple[torch.dtype, ...]:
    """The FP8 types that a device takes, its default first."""
    try:
        with torch.accelerator.device_index(device.index):
            return tuple(backend_for(device).fp8_dtypes())
    except (RuntimeError, ImportError):
        if device.type != "meta":  # which has a target only while the checker stands in for a driver
            raise
        return tuple(DIALECTS.values())


def _dialect(name: str, dtype: torch.dtype | None, device: torch.device) -> torch.dtype:
    allowed = device_dialects(device)
    if dtype is not None and dtype not in allowed:
        raise TypeError(f"{name} is {dtype}, but on {device} must be {' or '.join(map(str, allowed))}")
    return allowed[0] if dtype is None else dtype


@custom_op("quantize_rows")
def _quantize_rows(run: Backend, x: Batch, fp8: torch.dtype, power_of_two: bool) -> tuple[Tensor, Tensor]:
    q, scales, _ = run.quantize_rows(x, fp8, power_of_two)
    return scales, q.view(torch.uint8)


@_quantize_rows.register_fake
def _(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], dtype=torch.float32), x.new_empty(x.shape, dtype=torch.uint8)


@custom_op("quantize_groups")
def _quantize_groups(
    run: Backend, x: Batch, offs: Tensor, fp8: torch.dtype, power_of_two: bool
) -> tuple[Tensor, Tensor]:
    """The groups cut dimension 0, and q comes back transposed."""
    q, scales, _ = run.quantize_groups(x, run.groups_from_ends(offs, x.shape[0]), fp8, power_of_two)
    return scales, q.mT.view(torch.uint8)


@_quantize_groups.register_fake
def _(x: Tensor, offs: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(offs.shape[0], x.shape[1], dtype=torch.float32), x.new_empty(x.T.shape, dtype=torch.uint8)


@custom_op("scaled_grouped_mm")
def _scaled_grouped_mm(
    run: Backend,
    a: Batch,
    b: Tensor,
    offs: Tensor,
    a_scales: Batch,
    b_scales: Tensor,
    fp8: torch.dtype,
    dtype: torch.dtype,
) -> Tensor:
    groups, b = run.groups_from_ends(offs, a.shape[0]), b if b.stride(1) == 1 else b.mT.contiguous().mT
    c = run.ragged_rows(Scaled(a.view(fp8), a_scales, dtype), Scaled(b.view(fp8), b_scales, dtype), groups)
    return run.zero_tail(c, groups.offsets)


@_scaled_grouped_mm.register_fake
def _(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[2], dtype=rest[-1])
