"""Decodes packed weights into memory, for the dense layers that have rows enough to pay for it."""

import torch
import triton
import triton.language as tl

from anymoe.formats.codes import Codes
from anymoe.kernels.addressing import cdiv, span
from anymoe.kernels.launch import launch
from anymoe.kernels.packed.dequantize import decoder_of, dequantize, factors

_LINES, _COLS = 16, 256


@triton.jit(do_not_specialize=["lines"])
def unpack_kernel(
    words, scales, extra, out, lines, K: tl.constexpr, LINES: tl.constexpr, COLS: tl.constexpr, HOW: tl.constexpr
):
    """As `formats.codes.decode`, over all experts' rows as one matrix [lines, K]."""
    COL_BLOCKS: tl.constexpr = (K + COLS - 1) // COLS
    BLOCKS: tl.constexpr = (K + HOW.block - 1) // HOW.block
    line, col_block = span(tl.program_id(0) // COL_BLOCKS, LINES)[:, None], tl.program_id(0) % COL_BLOCKS
    word, block = span(col_block, COLS // HOW.planes)[None, :], span(col_block, COLS // HOW.block)[None, :]
    live = line < lines
    codes = tl.load(words + line * (K // HOW.planes) + word, live & (word < K // HOW.planes))
    place, exists, more = line * BLOCKS + block, live & (block < BLOCKS), None
    if HOW.zeros:
        more = tl.load(extra + place, exists)
    ready = factors(tl.load(scales + place, exists), more, HOW, tl.float32)
    values = dequantize(codes.reshape(LINES, COLS // HOW.block, HOW.block // HOW.planes), ready, HOW, tl.float32)
    if HOW.format == "nvfp4":
        values *= tl.load(extra + line, live)
    col = span(col_block, COLS)[None, :]
    tl.store(out + line * K + col, values, live & (col < K))


def unpack(b: Codes, dtype: torch.dtype) -> torch.Tensor:
    E, N, K = b._replace(transposed=False).shape
    weights = b.codes.new_empty(E, N, K, dtype=dtype)
    if weights.numel():
        launch(
            unpack_kernel, (cdiv(E * N, _LINES) * cdiv(K, _COLS),),
            b.codes.view(torch.int16), b.scales, b.extra, weights, E * N, K, _LINES, _COLS, decoder_of(b, dtype, None),
        )  # fmt: skip
    return weights.mT if b.transposed else weights
