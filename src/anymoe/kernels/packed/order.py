"""The orders in which decoded weights lie in the registers. Products follow them, so no weight is moved or repacked.

An int16 word holds four or two codes, one for each plane, and two words are decoded at a time.

- Hopper's tensor cores want two neighbouring terms of the sum from each of four threads in turn, whereas a thread reads
  consecutive codes. So where the sum runs along a line of codes, the rows' columns are shuffled, within spans of 64.
- Triton gives a thread of the older tensor cores a run of terms. Within it, both operands are reordered in registers.
- Where the result runs along it, a word's planes become the result's lines that one thread holds.
"""

import torch
import triton
import triton.language as tl

from anymoe.formats.codes import Codes
from anymoe.kernels.addressing import at, cdiv, span, strided
from anymoe.kernels.launch import launch
from anymoe.kernels.packed.dequantize import Decoder
from anymoe.operands import Shuffled

_SPAN = tl.constexpr(64)
_ROWS, _COLS = 4, 512


@triton.jit
def shuffled(block, PLANES: tl.constexpr):
    """A block of whole spans."""
    ROWS: tl.constexpr = block.shape[0]
    COLS: tl.constexpr = block.shape[1]
    parts = block.reshape(
        ROWS, COLS // _SPAN, 4, _SPAN // (8 * PLANES), 2, PLANES
    )  # thread, pair of words, word, plane
    return parts.permute(0, 1, 3, 5, 2, 4).reshape(ROWS, COLS)


def run_of(b: Codes, how: Decoder) -> int:
    """Triton lengthens a thread's run as the narrowest type that is loaded shrinks. A wrong guess costs only time."""
    return 8 if how.zeros or b.scales.itemsize == 1 else 4 if triton.__version__.startswith(("3.6.", "3.7.")) else 2


@triton.jit
def paired(block, PLANES: tl.constexpr, RUN: tl.constexpr):
    """With the weights that are decoded together side by side, and each two words within one thread's runs."""
    ROWS: tl.constexpr = block.shape[0]
    NEAR: tl.constexpr = PLANES if RUN >= 2 * PLANES else RUN // 2  # of a pair of words' planes, those in one run
    parts = block.reshape(ROWS, block.shape[1] // (8 * PLANES), 4, 2, PLANES // NEAR, NEAR)  # thread, word, plane
    return parts.permute(0, 1, 4, 2, 5, 3).reshape(block.shape)


@triton.jit
def dealt(block, PLANES: tl.constexpr):
    """[lines, n] with each PLANES consecutive lines where one thread has them: 8 apart, and half of the block."""
    LINES: tl.constexpr = block.shape[0]
    parts = block.reshape(LINES // (8 * PLANES), 8, PLANES // 2, 2, block.shape[1])
    return parts.permute(2, 0, 3, 1, 4).reshape(LINES, block.shape[1])


@triton.jit
def undealt(block, PLANES: tl.constexpr):
    LINES: tl.constexpr = block.shape[0]
    parts = block.reshape(PLANES // 2, LINES // (8 * PLANES), 2, 8, block.shape[1])
    return parts.permute(1, 3, 0, 2, 4).reshape(LINES, block.shape[1])


@triton.jit(do_not_specialize=["count"])
def shuffle_kernel(x, out, count, K: tl.constexpr, PLANES: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr):
    BLOCKS: tl.constexpr = (K + COLS - 1) // COLS
    row, col = span(tl.program_id(0) // BLOCKS, ROWS)[:, None], span(tl.program_id(0) % BLOCKS, COLS)[None, :]
    block = tl.load(x[0] + at(row, x[1]) + at(col, x[2]), (row < count) & (col < K))
    tl.store(out + row * K + col, shuffled(block, PLANES), (row < count) & (col < K))


def shuffle(x: torch.Tensor, planes: int) -> Shuffled:
    M, K = x.shape
    out = x.new_empty(M, K)
    launch(shuffle_kernel, (cdiv(M, _ROWS) * cdiv(K, _COLS),), strided(x), out, M, K, planes, _ROWS, _COLS)
    return Shuffled(out, planes)
