"""The orders in which decoded weights lie in the registers. Products follow them, so no weight is moved or repacked.

An int16 word holds four or two codes, one for each plane, and two words are decoded at a time. A tensor core wants two
neighbouring terms of its sum from each of four threads in turn, whereas a thread reads consecutive codes. So:

- Where the sum runs along a line of codes, the other operand's columns are shuffled to match, within spans of 64.
- Where the result runs along it, a word's planes become the result's lines that one thread holds.
"""

import os

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, cdiv, span, strided
from anymoe.kernels.launch import launch
from anymoe.operands import Shuffled

SPAN = tl.constexpr(int(os.environ.get("SPAN", 64)))
_ROWS, _COLS = 4, 512


@triton.jit
def shuffled(block, PLANES: tl.constexpr):
    """A block of whole spans."""
    ROWS: tl.constexpr = block.shape[0]
    COLS: tl.constexpr = block.shape[1]
    parts = block.reshape(ROWS, COLS // SPAN, 4, SPAN // (8 * PLANES), 2, PLANES)  # thread, pair of words, word, plane
    return parts.permute(0, 1, 3, 5, 2, 4).reshape(ROWS, COLS)


@triton.jit
def place_of(col, PLANES: tl.constexpr):
    """Where `shuffled` puts a column."""
    thread, pair = col % SPAN // (SPAN // 4), col % (SPAN // 4) // (2 * PLANES)
    return col // SPAN * SPAN + (pair * PLANES + col % PLANES) * 8 + thread * 2 + col // PLANES % 2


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


def padded(width: int) -> int:
    return cdiv(width, SPAN.value) * SPAN.value


@triton.jit(do_not_specialize=["count"])
def shuffle_kernel(x, out, count, K: tl.constexpr, PLANES: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr):
    BLOCKS: tl.constexpr = (K + COLS - 1) // COLS
    WIDTH: tl.constexpr = (K + SPAN - 1) // SPAN * SPAN
    row, col = span(tl.program_id(0) // BLOCKS, ROWS)[:, None], span(tl.program_id(0) % BLOCKS, COLS)[None, :]
    block = tl.load(x[0] + at(row, x[1]) + at(col, x[2]), (row < count) & (col < K), other=0.0)
    tl.store(out + row * WIDTH + col, shuffled(block, PLANES), (row < count) & (col < WIDTH))


def shuffle(x: torch.Tensor, planes: int) -> Shuffled:
    M, K = x.shape
    out = x.new_empty(M, padded(K))
    launch(shuffle_kernel, (cdiv(M, _ROWS) * cdiv(K, _COLS),), strided(x), out, M, K, planes, _ROWS, _COLS)
    return Shuffled(out, planes, K)
