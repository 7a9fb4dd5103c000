"""Addressing, loading and storing blocks, through tensor descriptors or through pointers.

A matrix reaches a GEMM kernel either as a descriptor or as the tuple (pointer, *strides). The helpers here tell the two
apart at compile time, so each kernel is written once for both load paths.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.target_info import current_target
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, to_ragged_indices

from anymoe.targets import Target

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def cdiv(size: int, block: int) -> int:
    """On the host. `triton.cdiv` takes microseconds, which add up over a step's launches."""
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    """On the host, for the same reason."""
    return 1 << (size - 1).bit_length()


def strided(tensor: torch.Tensor | None) -> tuple[Any, ...] | None:
    """A tensor as a kernel takes it on the pointer path."""
    return None if tensor is None else (tensor, *tensor.stride())


def describable(target: Target, *tensors: torch.Tensor) -> bool:
    """Whether the target's copy engine can reach all of these: contiguous rows that start on 16-byte bounds.

    Blackwell's driver encodes a ragged descriptor wrongly over less than 128 KiB (triton-lang/triton#10442).
    """
    least = 1 if target.name == "sm_90" else 2**17
    for tensor in tensors if target.descriptors else ():
        *outer, inner = tensor.stride()
        if inner != 1 or tensor.numel() * tensor.itemsize < least or tensor.data_ptr() % 16:
            return False
        if not all(0 < step < 2**33 and step * tensor.itemsize % 16 == 0 for step in outer):
            return False
    return target.descriptors


def aligned(*tensors: torch.Tensor) -> bool:
    """Whether Triton can prove wide accesses to all of these. Narrow ones hold an address for every element."""
    for tensor in tensors:
        strides = tensor.stride()
        steps = [size if step == 1 else step for size, step in zip(tensor.shape, strides, strict=True)]
        if 1 not in strides or tensor.data_ptr() % 16 or any(step % 16 for step in steps):
            return False
    return True


def ragged(matrix: torch.Tensor | None, block: list[int], descriptors: bool) -> Any:
    """A matrix as `load_rows` and `store_rows` take it."""
    return create_ragged_descriptor(matrix, block) if descriptors and matrix is not None else strided(matrix)


@triton.jit
def at(index, stride):
    """`index * stride` in 64 bits. Widening the index, not the stride, keeps Triton's knowledge of unit strides."""
    return tl.cast(index, tl.int64) * stride


@triton.jit
def span(block, SIZE: tl.constexpr):
    """The 64-bit indices of the block with this number."""
    return at(block, SIZE) + tl.arange(0, SIZE)


@triton.constexpr_function
def _widens(dtype: tl.dtype) -> bool:
    """Whether a product must run in fp32.

    The interpreter would multiply the bit patterns of bf16 values as integers. gfx90a's matrix units take fp16 values
    under 6e-5 for zero, and most gradients are that small.
    """
    return INTERPRETED.value or (dtype == tl.float16 and current_target().arch == "gfx90a")


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    if _widens(a.dtype):
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision=PRECISION)


@triton.jit
def _pointers(matrix, start, count, row, col, width, ROWS: tl.constexpr, COLS: tl.constexpr):
    # One 64-bit corner and offsets that never change: the loops around this then hold few addresses in registers.
    rows, cols = tl.arange(0, ROWS), tl.arange(0, COLS)
    corner = matrix[0] + at(tl.cast(start, tl.int64) + row, matrix[1]) + at(col, matrix[2])
    inside = (rows < count - row)[:, None] & (cols < width - col)[None, :]
    return corner + (at(rows, matrix[1])[:, None] + at(cols, matrix[2])[None, :]), inside


@triton.jit
def load_rows(matrix, start, count, row, col, width, ROWS: tl.constexpr, COLS: tl.constexpr):
    """The block at (row, col) of `matrix[start:start + count, :width]`, zero outside it."""
    if isinstance(matrix, tl.tensor_descriptor):
        block = load_ragged(matrix, start, count, [row, col])
    else:
        pointers, inside = _pointers(matrix, start, count, row, col, width, ROWS, COLS)
        block = tl.load(pointers, inside, other=0.0)
    return block


@triton.jit
def load_rows_transposed(matrix, start, count, row, col, width, ROWS: tl.constexpr, COLS: tl.constexpr):
    """`load_rows(...).T`. Pointers swap their strides instead, as a transposed load would go through registers."""
    if isinstance(matrix, tl.tensor_descriptor):
        block = load_ragged(matrix, start, count, [row, col]).T
    else:
        swapped = (matrix[0] + at(start, matrix[1]), matrix[2], matrix[1])
        block = load_rows(swapped, 0, width, col, row, count, COLS, ROWS)
    return block


@triton.jit
def store_rows(matrix, start, count, col, width, block):
    """Write a block at (0, col) of `matrix[start:start + count, :width]`, and nothing outside it."""
    if isinstance(matrix, tl.tensor_descriptor):
        outer, end, row = to_ragged_indices(start, count, 0)  # `store_ragged` does this, but fails in the interpreter
        matrix.store([outer, end, row, col], block.to(matrix.dtype).reshape(1, 1, block.shape[0], block.shape[1]))
    else:
        pointers, inside = _pointers(matrix, start, count, 0, col, width, block.shape[0], block.shape[1])
        tl.store(pointers, block, inside)


@triton.jit
def halves(block):
    """The left and right half. Storing them in turn needs half the shared memory."""
    return block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def swizzle(tile, row_tiles, col_tiles):
    """A tile's row and column number. Tiles go down bands of eight rows, so that neighbours share operands in L2."""
    band, place = tile // (8 * col_tiles) * 8, tile % (8 * col_tiles)
    height = tl.minimum(row_tiles - band, 8)
    return band + place % height, place // height
