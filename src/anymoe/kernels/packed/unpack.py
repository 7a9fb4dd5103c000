"""Decodes packed weights into memory, for the products that have rows enough to pay for it."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from anymoe.formats.codes import FORMATS, Codes
from anymoe.kernels.addressing import cdiv, span
from anymoe.kernels.device import current_target
from anymoe.kernels.launch import launch
from anymoe.kernels.packed.dequantize import fp4_planes, fp8_planes, has_fast_decoder, repeated

_LINES, _COLS = 16, 256
SCRATCH_BYTES = 2**28


@triton.jit(do_not_specialize=["lines"])
def unpack_kernel(
    words, scales, global_scales, out, lines, K: tl.constexpr,
    LINES: tl.constexpr, COLS: tl.constexpr, PLANES: tl.constexpr, BLOCK: tl.constexpr,
    FORMAT: tl.constexpr, FAST: tl.constexpr,
):  # fmt: skip
    """`out = code * scale * global scale` in fp32, rounded once, over all experts' rows as one matrix [lines, K]."""
    COL_BLOCKS: tl.constexpr = (K + COLS - 1) // COLS
    BLOCKS: tl.constexpr = (K + BLOCK - 1) // BLOCK
    line, col_block = span(tl.program_id(0) // COL_BLOCKS, LINES)[:, None], tl.program_id(0) % COL_BLOCKS
    word, block = span(col_block, COLS // PLANES)[None, :], span(col_block, COLS // BLOCK)[None, :]
    live = line < lines
    packed = tl.load(words + line * (K // PLANES) + word, live & (word < K // PLANES))
    scale = tl.load(scales + line * BLOCKS + block, live & (block < BLOCKS))
    if FORMAT == "fp8_block":
        even, odd = fp8_planes(packed, tl.float32, FAST)
        values = tl.interleave(even, odd) * repeated(scale, BLOCK)
    else:
        first, second, third, fourth = fp4_planes(packed, scale, FORMAT, tl.float32, FAST)
        values = tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))
    if FORMAT == "nvfp4":
        values *= tl.load(global_scales + line, live) * (256.0 if FAST else 1.0)
    col = span(col_block, COLS)[None, :]
    tl.store(out + line * K + col, values, live & (col < K))


def unpack_in_turn(b: Codes, dtype: torch.dtype, rows: int = 0) -> Iterator[tuple[int, int, torch.Tensor]]:
    """Each run of experts, as its start, length and weights. They share one buffer, so use each before the next.

    Each run costs the host three launches, so the buffer may grow to twice what the product's own `rows` take.
    """
    E, N, K = b._replace(transposed=False).shape
    room = max(SCRATCH_BYTES // dtype.itemsize, 2 * rows * max(N, K))
    step = int(cdiv(E, cdiv(E, max(1, room // max(1, N * K)))))
    scratch = b.codes.new_empty(step, N, K, dtype=dtype)
    kind, fast = FORMATS[b.format], has_fast_decoder(current_target(), dtype)
    for start in range(0, E, step):
        part = b.experts(start, min(step, E - start))
        weights = scratch.narrow(0, 0, len(part.codes))
        if weights.numel():
            launch(
                unpack_kernel, (cdiv(len(weights) * N, _LINES) * cdiv(K, _COLS),),
                part.codes.view(torch.int16), part.scales, part.extra, weights, len(weights) * N, K,
                _LINES, _COLS, kind.planes, kind.block, b.format, fast,
            )  # fmt: skip
        yield start, len(weights), weights.mT if b.transposed else weights
