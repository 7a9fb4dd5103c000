"""The grouped GEMM that decodes packed weights as it streams them, for groups of few rows.

An int16 word holds four FP4 or two FP8 codes. Taking the nth code of every word gives a plane, which is a dot's operand
as it lies in the registers. The rows come with their columns in the same order, so no weight is moved or repacked.
"""

import torch
import triton
import triton.language as tl

from anymoe.activation import IDENTITY, Epilogue
from anymoe.formats.codes import FORMATS, Codes
from anymoe.kernels.activation import activate, add_bias, tile_columns
from anymoe.kernels.addressing import at, cdiv, dot, span, strided
from anymoe.kernels.device import current_target, dot_precision
from anymoe.kernels.gemm.choose import packed_tile, stays_packed
from anymoe.kernels.launch import launch
from anymoe.kernels.packed.dequantize import fp4_planes, fp8_planes, has_fast_decoder
from anymoe.kernels.packed.unpack import unpack_in_turn


@triton.jit
def _product(
    rows, live, words, scales, K: tl.constexpr, DEPTH: tl.constexpr, PLANES: tl.constexpr, BLOCK: tl.constexpr,
    FORMAT: tl.constexpr, FAST: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """[COLS, ROWS], from pointers to the start of each row of a, and of each row of codes and scales."""
    DTYPE: tl.constexpr = rows.dtype.element_ty
    total = tl.zeros((words.shape[0], rows.shape[0]), tl.float32)
    for step in range((K + DEPTH - 1) // DEPTH):
        word = step * (DEPTH // PLANES) + tl.arange(0, DEPTH // PLANES)
        inside = (word < K // PLANES) | (K % DEPTH == 0)
        packed = tl.load(words[:, None] + word[None, :], inside[None, :], other=0)
        if FORMAT == "fp8_block":  # a step lies within a block, so its scale can wait for the sum
            scale = tl.load(scales + step * DEPTH // BLOCK)
            planes, part = fp8_planes(packed, DTYPE, FAST), tl.zeros_like(total)
        else:
            block = step * (DEPTH // BLOCK) + tl.arange(0, DEPTH // BLOCK)
            scale = tl.load(
                scales[:, None] + block[None, :], ((block < K // BLOCK) | (K % DEPTH == 0))[None, :], other=0
            )
            planes, part = fp4_planes(packed, scale, FORMAT, DTYPE, FAST), total
        for plane in tl.static_range(PLANES):
            place = plane * (K // PLANES) + word
            right = tl.load(rows[None, :] + place[:, None], live[None, :] & inside[:, None], other=0.0)
            part = dot(planes[plane], right, part, PRECISION)
        total = total + part * scale[:, None] if FORMAT == "fp8_block" else part
    return total


@triton.jit(do_not_specialize=["M"])
def packed_rows_kernel(
    a, words, scales, global_scales, bias, c, offsets, experts, M, N, K: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr, PLANES: tl.constexpr, BLOCK: tl.constexpr,
    C_PLANES: tl.constexpr, FORMAT: tl.constexpr, FAST: tl.constexpr, ACT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`c[rows of g] = activation(a[rows of g] @ weights[e].T + bias[e])`, with `e = experts[g]`, or g.

    A program streams some of one expert's weights as the dot's left operand, once for every ROWS of its rows. Without
    `offsets`, all M rows are one group. c is written in planes too, if another such product will read it.
    """
    col_tiles = tl.cdiv(N, COLS)
    group, col_tile = tl.program_id(0) // col_tiles, tl.program_id(0) % col_tiles
    start = 0 if offsets is None else tl.load(offsets + group)
    count = M if offsets is None else tl.load(offsets + group + 1) - start
    expert = group if experts is None else tl.load(experts + group)
    cols, inside = tile_columns(col_tile, N, COLS, ACT)
    line = at(expert, N) + tl.where(inside, cols, 0)

    for first in range(0, count, ROWS):
        live = tl.arange(0, ROWS) < count - first
        row = tl.cast(start, tl.int64) + first + tl.arange(0, ROWS)
        total = _product(
            a + row * K, live, words + line * (K // PLANES), scales + line * ((K + BLOCK - 1) // BLOCK),
            K, DEPTH, PLANES, BLOCK, FORMAT, FAST, PRECISION,
        )  # fmt: skip
        if FORMAT == "nvfp4":
            total *= tl.load(global_scales + line)[:, None] * (256.0 if FAST else 1.0)
        out = activate(add_bias(total.T, bias, expert, cols, inside), ACT)
        width, out_cols = N // 2 if ACT.gated else N, span(col_tile, out.shape[1])
        place = out_cols % C_PLANES * (width // C_PLANES) + out_cols // C_PLANES
        tl.store(c + (row * width)[:, None] + place[None, :], out, live[:, None] & (out_cols < width)[None, :])


def planes_of(b: Codes) -> int:
    return FORMATS[b.format].planes


def in_planes(a: torch.Tensor, b: Codes) -> torch.Tensor:
    """The rows [M,K] with their columns in the order that a product with b takes."""
    return a.unflatten(1, (a.shape[1] // planes_of(b), planes_of(b))).mT.contiguous().flatten(1)


def packed_rows(
    a: torch.Tensor,
    b: Codes,
    offsets: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    epilogue: Epilogue = IDENTITY,
    experts: torch.Tensor | None = None,
    c_planes: int = 1,
) -> torch.Tensor:
    """[M,K] in planes x [G,K,N] -> [M,N], activated. Rows past the last group are left unwritten."""
    M, (G, K, N), target = a.shape[0], b.shape, current_target()
    c = a.new_empty(M, N // (1 + epilogue.gated))
    fast = has_fast_decoder(target, a.dtype)
    tile = packed_tile(a.dtype, M, b)
    groups = G if experts is None else experts.shape[0]
    launch(
        packed_rows_kernel, (groups * cdiv(N, tile.cols),),
        a, b.codes.view(torch.int16), b.scales, b.extra, strided(bias), c, offsets, experts, M, N, K,
        *tile.block, planes_of(b), FORMATS[b.format].block, c_planes, b.format, fast, epilogue,
        dot_precision(target, a.dtype), num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return c


def packed_linear(x: torch.Tensor, weight: Codes) -> torch.Tensor:
    """`x @ weight[0].T`."""
    if stays_packed(x.shape[0], weight.mT):
        return packed_rows(in_planes(x, weight), weight.mT)
    ((_, _, weights),) = unpack_in_turn(weight, x.dtype)
    return torch.mm(x, weights.flatten(0, 1).mT, out=x.new_empty(x.shape[0], weight.shape[1]))
