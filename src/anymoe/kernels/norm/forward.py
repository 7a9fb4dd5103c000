"""RMSNorm's forward pass, with the residual add."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, cdiv, span
from anymoe.kernels.device import current_target
from anymoe.kernels.launch import launch
from anymoe.kernels.norm.tiles import forward_tile


def as_rows(tensor: torch.Tensor | None) -> tuple[torch.Tensor, int] | None:
    """[..., H] as (pointer, row stride). Rows with gaps inside are copied, which costs less than narrow loads."""
    if tensor is None:
        return None
    if not tensor.is_contiguous():
        tensor = tensor.flatten(0, -2) if tensor.ndim > 1 else tensor.contiguous()
        if tensor.ndim == 2 and tensor.stride(1) == 1:
            return tensor, tensor.stride(0)
    return tensor.contiguous(), tensor.shape[-1]


def as_weight(weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """No narrower than x, or Triton gives it another layout and converts between the two in shared memory."""
    return x.new_empty(weight.shape).copy_(weight) if weight.itemsize < x.itemsize else weight.contiguous()


@triton.jit
def load_block(matrix, row, col, inside):
    """From the result of `as_rows`, in fp32."""
    return tl.load(matrix[0] + at(row, matrix[1]) + col, inside, other=0.0).to(tl.float32)


@triton.jit
def load_weight(weight, col, width, ROWS: tl.constexpr):
    """Loaded in the block's shape: a single row would get a layout of its own, and go through shared memory."""
    return tl.load(weight + col + tl.zeros((ROWS, 1), tl.int32), col < width, other=0.0).to(tl.float32)


@triton.jit
def _add(x, residual, total, row, col, inside, width):
    """The block to normalise. A sum is rounded first, so that the backward pass finds the same values in `total`."""
    block = load_block(x, row, col, inside)
    if residual is not None:
        rounded = (block + load_block(residual, row, col, inside)).to(total.dtype.element_ty)
        tl.store(total + at(row, width) + col, rounded, inside)
        block = rounded.to(tl.float32)
    return block


@triton.jit
def _store_weighted(y, weight, block, row, col, inside, width):
    tl.store(y + at(row, width) + col, block * load_weight(weight, col, width, block.shape[0]), inside)


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    x, residual, weight, y, total, rows, width, eps, ROWS: tl.constexpr, COLS: tl.constexpr, WHOLE: tl.constexpr
):
    """`total = x + residual` and `y = total * rsqrt(mean(total^2) + eps) * weight`, all [rows, width].

    Rows that fit in registers `WHOLE` are read once. Wider ones go by in pieces, the second time from the cache.
    """
    row, col = span(tl.program_id(0), ROWS)[:, None], tl.arange(0, COLS)[None, :]
    if WHOLE:
        inside = (row < rows) & (col < width)
        block = _add(x, residual, total, row, col, inside, width)
        scale = tl.rsqrt(tl.sum(block * block, 1, keep_dims=True) / width + eps)
        _store_weighted(y, weight, block * scale, row, col, inside, width)
    else:
        squares = tl.zeros((ROWS, COLS), tl.float32)
        for start in range(0, width, COLS):
            block = _add(x, residual, total, row, start + col, (row < rows) & (start + col < width), width)
            squares += block * block
        scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / width + eps)
        tl.debug_barrier()  # a thread may read a part of `total` that another wrote
        for start in range(0, width, COLS):
            inside = (row < rows) & (start + col < width)
            block = load_block(x if residual is None else (total, width), row, start + col, inside)
            _store_weighted(y, weight, block * scale, row, start + col, inside, width)


def norm_forward(
    x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The norm of `x + residual` [..., H], and that sum if there is a residual."""
    width = int(x.shape[-1])
    rows, tile = x.numel() // width, forward_tile(current_target(), width)
    y = x.new_empty(x.shape)
    total = None if residual is None else x.new_empty(x.shape)
    launch(
        norm_kernel, (cdiv(rows, tile.rows),),
        as_rows(x), as_rows(residual), as_weight(weight, x), y, total, rows, width, eps,
        tile.rows, tile.cols, width <= tile.cols, num_warps=tile.warps,
    )  # fmt: skip
    return y, total
