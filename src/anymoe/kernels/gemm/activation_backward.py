"""The row-wise middle of the backward pass. It is a kernel of its own because it spills in a GEMM's epilogue."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from anymoe.activation import Epilogue
from anymoe.formats.codes import Stack
from anymoe.kernels.activation import gate_and_up, gate_term, up_term
from anymoe.kernels.addressing import at, cdiv, span, strided
from anymoe.kernels.fp8.mx.blocks import store_by_column, store_by_row
from anymoe.kernels.fp8.mx.quantize import mx_quantize
from anymoe.kernels.fp8.scaling import magnitude, multiplier_and_scale
from anymoe.kernels.gemm.choose import fuses_backward
from anymoe.kernels.launch import launch
from anymoe.kernels.routing.schedule import schedule
from anymoe.operands import Microscaled, Rows, Scaled, Sorted, empty_microscaled, source

_NARROW, _WIDE = (4, 256, 4), (1, 2048, 8)  # rows, columns, warps


@triton.jit
def _microscale(by_row, by_column, tile, first, block, col, width, like):
    block = block.to(like.dtype.element_ty)
    store_by_row(by_row, tile, block, first, col, width)
    store_by_column(by_column, tile, block, first, col, width)


@triton.jit(do_not_specialize=["rows", "groups"], do_not_specialize_on_alignment=["table", "tiles"])
def activation_backward_kernel(
    grad, pre, weights, order, offsets, more, grad_pre, grad_weights, q, scales, rows, groups, width,
    table, tiles, by_row, by_column, weighted,
    ACT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    """From `grad = dy @ down` [R,I], not yet weighted, and the pre-activation, with a = activation(pre) and weight w:

    `grad_pre = w * grad * a'`, `grad_weights = sum(grad * a) + more`, and `w * a` over `grad`, for down's gradient.
    The second saves keeping the experts' outputs, and the third their activations. Skipped rows get zeros.
    With q, `grad_pre` is also quantized by rows, read back while it is still in the cache.

    With a `table` of tiles, a program takes a quarter of one, and skipped rows are left alone. `grad_pre` then also
    goes to the blocks `by_row` and `by_column` in MXFP8, and `w * a` to `weighted`.
    """
    if table is None:
        row = span(tl.program_id(0), ROWS)
        exists, live = row < rows, row < tl.load(offsets + groups)
    else:
        tile, first = tl.program_id(0) // (128 // ROWS), tl.program_id(0) % (128 // ROWS) * ROWS
        if tile >= tl.load(tiles):
            return
        entry, lane = table + at(tile, 3), first + tl.arange(0, ROWS)
        row, live = tl.load(entry + 1).to(tl.int64) + lane, lane < tl.load(entry + 2)
        exists = live
    slot = tl.load(order + row, exists, other=0).to(tl.int64)
    weight = tl.load(weights + slot, live, other=0.0).to(tl.float32)[:, None]
    narrow, wide = at(row, width)[:, None], at(row, 2 * width if ACT.gated else width)[:, None]

    total, largest = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.int32)
    for block in range(tl.cdiv(width, COLS)):
        col, pair = span(block, COLS)[None, :], span(block, 2 * COLS)[None, :]
        read, write = live[:, None] & (col < width), exists[:, None] & (col < width)
        g = tl.load(grad + narrow + col, read, other=0.0).to(tl.float32)
        if ACT.interleaved:
            both = tl.load(pre + wide + pair, live[:, None] & (pair < 2 * width), other=0.0)
            gate, up = gate_and_up(both.to(tl.float32), ACT)
        else:
            gate = tl.load(pre + wide + col, read, other=0.0).to(tl.float32)
            if ACT.paired:
                up = tl.load(pre + wide + width + col, read, other=0.0).to(tl.float32)

        value, slope = gate_term(gate, ACT)
        grad_gate = weight * g * slope
        if ACT.gated:
            factor, up_slope = up_term(up, ACT)
            grad_gate, grad_up, value = grad_gate * factor, weight * g * value * up_slope, value * factor
            largest = tl.maximum(largest, magnitude(grad_up.to(pre.dtype.element_ty)))
        largest = tl.maximum(largest, magnitude(grad_gate.to(pre.dtype.element_ty)))
        total += g * value

        tl.debug_barrier()  # with odd widths, a thread overwrites what another one reads
        tl.store(grad + narrow + col, weight * value, write)
        if ACT.interleaved:
            both = tl.join(grad_gate, grad_up).reshape(ROWS, 2 * COLS)
            tl.store(grad_pre + wide + pair, both, exists[:, None] & (pair < 2 * width))
        else:
            tl.store(grad_pre + wide + col, grad_gate, write)
            if ACT.paired:
                tl.store(grad_pre + wide + width + col, grad_up, write)
        if table is not None:
            _microscale(None, weighted, tile, first, weight * value, block * COLS, width, pre)
            if ACT.interleaved:
                _microscale(by_row, by_column, tile, first, both, block * 2 * COLS, 2 * width, pre)
            else:
                _microscale(by_row, by_column, tile, first, grad_gate, block * COLS, width, pre)
                if ACT.paired:
                    _microscale(by_row, by_column, tile, first, grad_up, width + block * COLS, 2 * width, pre)
    by_weight = tl.sum(total, 1)
    if more is not None:
        by_weight += tl.load(more + slot, live, other=0.0)
    tl.store(grad_weights + slot, by_weight, exists)

    if q is not None:
        multiplier, scale = multiplier_and_scale(tl.max(largest, 1), q.dtype.element_ty, False)
        tl.store(scales + row, scale, exists)
        tl.debug_barrier()  # a thread now reads what others wrote
        full = 2 * width if ACT.gated else width
        for block in range(tl.cdiv(full, 2 * COLS)):
            cols = span(block, 2 * COLS)[None, :]
            inside = exists[:, None] & (cols < full)
            scaled = tl.load(grad_pre + wide + cols, inside, other=0.0).to(tl.float32) * multiplier[:, None]
            tl.store(q + wide + cols, scaled.to(q.dtype.element_ty), inside)


def activation_backward(
    grad: torch.Tensor,
    pre: torch.Tensor,
    weights: torch.Tensor,
    slots: Sorted,
    more: torch.Tensor | None,
    epilogue: Epilogue,
    fp8: torch.dtype | None,
) -> tuple[torch.Tensor, Scaled | None, torch.Tensor]:
    """The gradient of `pre`, the same in `fp8`, and that of `weights`. `grad` becomes the weighted activation."""
    R, width = grad.shape
    new = weights.new_empty if weights.numel() == R else weights.new_zeros  # slots that have no row are not reached
    grad_pre, grad_weights = pre.new_empty(pre.shape), new(weights.shape)
    scaled = None
    if fp8:
        scaled = Scaled(pre.new_empty(pre.shape, dtype=fp8), pre.new_empty(R, dtype=torch.float32), pre.dtype)
    rows, cols, warps = _WIDE if fp8 and width >= 2048 else _NARROW  # few long rows at a time stay in the cache
    launch(
        activation_backward_kernel, (cdiv(R, rows),), grad, pre.contiguous(), weights.contiguous(), slots.order,
        slots.offsets, more, grad_pre, grad_weights, *(scaled[:2] if scaled else (None, None)),
        R, len(slots.offsets) - 1, width, *[None] * 5, epilogue, rows, cols, num_warps=warps,
    )  # fmt: skip
    return grad_pre, scaled, grad_weights


def fused_backward_for(
    grad: Rows, b: Stack, pre: torch.Tensor, epilogue: Epilogue
) -> Callable[..., tuple[torch.Tensor, ...]] | None:
    """A launcher that does `ragged_rows` and then `activation_backward` in one kernel, if there is one for these.

    It leaves the skipped rows unwritten.
    """
    if not fuses_backward(source(grad)[0], b, pre, epilogue):
        return None
    from anymoe.kernels.gemm.hopper.backward import backward_on_hopper

    return backward_on_hopper


def mx_activation_backward(
    grad: torch.Tensor,
    pre: torch.Tensor,
    weights: torch.Tensor,
    slots: Sorted,
    more: torch.Tensor | None,
    epilogue: Epilogue,
    by_column: bool,
) -> tuple[torch.Tensor, Microscaled, torch.Tensor, Microscaled]:
    """Likewise, with the second in MXFP8 by rows. `by_column` adds that direction, and the weighted activation."""
    (R, width), G, groups = grad.shape, len(slots.offsets) - 1, slots.groups
    if width % 32:  # a scale would span the end of the gate and the start of the up half
        grad_pre, _, grad_weights = activation_backward(grad, pre, weights, slots, more, epilogue, None)
        quantized = mx_quantize(grad_pre, groups, True, by_column)
        return grad_pre, quantized, grad_weights, mx_quantize(grad, groups, False, by_column)
    grad_pre, grad_weights, tiles = pre.new_empty(pre.shape), weights.new_zeros(weights.shape), schedule(groups, R, 128)
    quantized = empty_microscaled(pre, R, pre.shape[1], G, True, by_column)
    weighted = empty_microscaled(pre, R, width, G, False, by_column)
    launch(
        activation_backward_kernel, (4 * tiles.most,), grad, pre.contiguous(), weights.contiguous(), slots.order,
        slots.offsets, more, grad_pre, grad_weights, None, None, R, G, width, tiles.table, tiles.total,
        *map(strided, (quantized.by_row, quantized.by_column, weighted.by_column)), epilogue, 32, 64, num_warps=8,
    )  # fmt: skip
    return grad_pre, quantized, grad_weights, weighted
