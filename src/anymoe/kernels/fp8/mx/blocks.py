"""Writing and reading the blocks of a `Microscaled` operand."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from anymoe.kernels.addressing import INTERPRETED, at, strided
from anymoe.kernels.fp8.scaling import magnitude
from anymoe.operands import BLOCK_BYTES, BLOCK_VALUES

_BYTES, _VALUES = tl.constexpr(BLOCK_BYTES), tl.constexpr(BLOCK_VALUES)


@triton.jit
def _quantize(x):
    """[lines, depth] -> its bytes, and scales [lines, depth / 32]. The rule is torchao's `RCEIL`."""
    spans = x.to(tl.float32).reshape(x.shape[0], x.shape[1] // 32, 32)
    largest = tl.max(magnitude(spans), 2)
    # 448 is 1.75 * 2^8, so a mantissa above 1.75 takes the next exponent.
    scale = tl.maximum(((tl.minimum(largest, 0x7F800000) + 0x1FFFFF) >> 23) - 8, 0)
    multiplier = tl.where(scale == 0, 127, 254 - scale) << 23
    scale = tl.where(largest < 0x7F800000, scale, tl.where(largest == 0x7F800000, 254, 255))
    multiplier = tl.where(scale < 254, multiplier, tl.where(scale == 254, 0x400000, 0x7FC00000))  # 2^-127, and NaN
    spans *= multiplier.to(tl.float32, bitcast=True)[:, :, None]
    spans = tl.clamp(spans, -448.0, 448.0, propagate_nan=tl.PropagateNan.ALL)
    return spans.reshape(x.shape).to(tl.float8e4nv).to(tl.uint8, bitcast=True), scale.to(tl.uint8)


@triton.jit
def _store(blocks, outer, x, first_line, lines, first_k, depth):
    """Quantizes x [lines, depth] into one row of blocks, which goes along either the lines or the sum."""
    values, scales = _quantize(x)
    line, k = first_line + tl.arange(0, x.shape[0])[:, None], first_k + tl.arange(0, x.shape[1])[None, :]
    span = first_k // 32 + tl.arange(0, x.shape[1] // 32)[None, :]
    row = blocks[0] + at(outer, blocks[1]) + at(line // 128, _BYTES)
    tl.store(row + line % 128 * 128 + (at(k // 128, _BYTES) + k % 128), values, (line < lines) & (k < depth))
    row += _VALUES + line % 32 * 16 + line % 128 // 32 * 4
    tl.store(row + (at(span // 4, _BYTES) + span % 4), scales, (line < lines) & (span * 32 < depth))


@triton.jit
def store_by_row(blocks, tile, x, row, col, width):
    """x is at (row, col) of a tile's [128, width], and zero outside it. `blocks` is (pointer, stride), or None."""
    if blocks is not None:
        _store(blocks, tile, x, row, 128, col, width)


@triton.jit
def store_by_column(blocks, tile, x, row, col, width):
    """Likewise. x must also be zero past the tile's last row."""
    if blocks is not None:
        _store(blocks, tile, x.T, col, width, row, 128)


def readable(blocks: torch.Tensor, lines: int, descriptors: bool) -> tuple[Any, Any]:
    """The values and the scales as `load_blocks` takes them, for so many lines at a time."""
    counts, steps = (blocks.shape[0], blocks.shape[1] // BLOCK_BYTES), (blocks.shape[1], BLOCK_BYTES)
    values = blocks.view(torch.float8_e4m3fn).as_strided((*counts, 128, 128), (*steps, 128, 1))
    scales = blocks.narrow(1, BLOCK_VALUES, 512).as_strided((*counts, 2, 256), (*steps, 256, 1))
    if not descriptors:
        return strided(values), strided(scales)
    values_block, scales_block = [1, lines // 128, 128, 128], [1, lines // 128, 2, 256]
    return TensorDescriptor.from_tensor(values, values_block), TensorDescriptor.from_tensor(scales, scales_block)


@triton.jit
def load_blocks(values, scales, outer, inner, LINES: tl.constexpr):
    """Values [LINES, 128] and scales [LINES, 4], from block `inner` on. All are zero if `outer` is -1."""
    if isinstance(values, tl.tensor_descriptor):
        block, factors = values.load([outer, inner, 0, 0]).reshape(LINES, 128), scales.load([outer, inner, 0, 0])
        factors = factors.reshape(LINES // 128, 1, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(LINES, 4)
    else:
        tl.static_assert(LINES == 128)
        line, corner = tl.arange(0, 128)[:, None], at(outer, values[1]) + at(inner, _BYTES)
        block = tl.load(values[0] + corner + (line * 128 + tl.arange(0, 128)[None, :]), outer >= 0, other=0.0)
        within = line % 32 * 16 + line // 32 * 4 + tl.arange(0, 4)[None, :]
        factors = tl.load(scales[0] + corner + within, outer >= 0, other=0)
    return block, factors


@triton.jit
def _dequantize(values, scales):
    factors = tl.where(scales == 255, 0x7FC00000, scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return (values.to(tl.float32).reshape(values.shape[0], 4, 32) * factors[:, :, None]).reshape(values.shape)


@triton.jit
def multiply_blocks(a, b, total):
    """`total + a @ b.T`, for two results of `load_blocks`."""
    if INTERPRETED:  # Triton 3.6's has no `dot_scaled`
        total = tl.dot(_dequantize(a[0], a[1]), _dequantize(b[0], b[1]).T, total)
    else:
        total = tl.dot_scaled(a[0], a[1], "e4m3", b[0].T, b[1], "e4m3", total)
    return total
