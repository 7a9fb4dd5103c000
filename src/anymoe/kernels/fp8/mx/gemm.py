"""Both grouped GEMMs on `Microscaled` operands. Those are whole blocks, so no load needs a mask or an alignment."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from anymoe.activation import IDENTITY, Epilogue
from anymoe.kernels.activation import activate, tile_columns
from anymoe.kernels.addressing import at, cdiv, describable, ragged, strided, swizzle
from anymoe.kernels.device import current_target, dot_precision
from anymoe.kernels.fp8.mx.blocks import load_blocks, multiply_blocks, readable, store_by_row
from anymoe.kernels.fp8.mx.choose import mx_tile
from anymoe.kernels.fp8.mx.quantize import mx_weights
from anymoe.kernels.gemm.ragged_reduction import store_halves
from anymoe.kernels.gemm.ragged_rows import finish_tile, split_results
from anymoe.kernels.launch import launch
from anymoe.kernels.low_rank.term import term_of
from anymoe.kernels.routing.schedule import schedule
from anymoe.operands import Groups, LowRank, Microscaled, empty_microscaled

_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@triton.jit(do_not_specialize_on_alignment=["table", "total"], do_not_specialize=["most"])
def mx_rows_kernel(
    a, a_scales, b, b_scales, term, bias, left, right, activated, quantized, table, total, most, K, N,
    COLS: tl.constexpr, RANK: tl.constexpr, ACT: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """As `ragged_rows_kernel`. `quantized` takes the activation as the next product's operand."""
    row_tiles = tl.minimum(tl.maximum(tl.load(total), 0), most)  # as it is anyway, but the checker cannot know
    col_tiles, steps = tl.cdiv(N, COLS), tl.maximum(tl.cdiv(K, 128), 1)
    for tile in range(tl.program_id(0), row_tiles * col_tiles, tl.num_programs(0)):
        row_tile, col_tile = swizzle(tile, row_tiles, col_tiles)
        entry = table + at(row_tile, 3)
        group, start, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        c = tl.zeros((128, COLS), tl.float32)
        for step in tl.range(steps, disallow_acc_multi_buffer=True):
            rows = load_blocks(a, a_scales, row_tile, step, 128)
            c = multiply_blocks(rows, load_blocks(b, b_scales, group * steps + step, col_tile * (COLS // 128), COLS), c)

        cols, inside = tile_columns(col_tile, N, COLS, ACT)
        c = finish_tile(
            c, term, bias, left, right, activated, group, start, count, col_tile, cols, inside, N, RANK, ACT, PRECISION
        )
        if quantized is not None:  # past the last column c is zero, and so is every activation
            value = activate(c, ACT, DTYPE)
            store_by_row(quantized, row_tile, value, 0, col_tile * value.shape[1], N // 2 if ACT.gated else N)


def mx_rows(
    a: Microscaled,
    b: torch.Tensor,
    groups: Groups,
    bias: torch.Tensor | None = None,
    epilogue: Epilogue = IDENTITY,
    c: torch.Tensor | None = None,
    term: LowRank | None = None,
    quantizes: bool = False,
) -> torch.Tensor | Microscaled:
    """`ragged_rows`, which quantizes b first. If it `quantizes`, the activation comes back by rows."""
    assert a.by_row is not None
    (M, K), (G, _, N), target = a.shape, b.shape, current_target()
    width, activated, quantized = N // (1 + epilogue.gated), None, None
    result: torch.Tensor | Microscaled
    if quantizes:
        result = empty_microscaled(b, M, width, G, True, False)
        quantized = result.by_row
    elif epilogue == IDENTITY:
        result = c = b.new_empty(M, N) if c is None else c
    else:
        result = activated = b.new_empty(M, width)
    if not (M and N):
        return result

    results = split_results(c, activated, epilogue)
    stores = describable(target, *(out for out in results if out is not None))
    tile, tiles = mx_tile(b.dtype, N, stores and term is None), schedule(groups, M, 128)
    most, (low, rank) = tiles.most * cdiv(N, tile.cols), term_of(term)
    launch(
        mx_rows_kernel, (min(most, target.processors) if target.descriptors else most,),
        *readable(a.by_row, 128, target.descriptors),
        *readable(mx_weights(b, tile.cols, epilogue.paired), tile.cols, target.descriptors), low, strided(bias),
        *(ragged(out, [128, tile.cols // 2], stores) for out in results), strided(quantized),
        tiles.table, tiles.total, tiles.most, K, N, tile.cols, rank, epilogue, _TYPES[b.dtype],
        dot_precision(target, b.dtype), num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return result


@triton.jit(do_not_specialize=["groups"])
def mx_reduction_kernel(a, a_scales, b, b_scales, c, offsets, groups, M, N, COLS: tl.constexpr):
    """As `ragged_reduction_kernel`. `offsets` counts tiles of rows, each of which is one step."""
    row_tiles, col_tiles = tl.cdiv(M, 128), tl.cdiv(N, COLS)
    per_group = row_tiles * col_tiles
    for tile in range(tl.program_id(0), groups * per_group, tl.num_programs(0)):
        group = tile // per_group
        start, end = tl.load(offsets + group), tl.load(offsets + group + 1)
        row_tile, col_tile = swizzle(tile % per_group, row_tiles, col_tiles)
        total = tl.zeros((128, COLS), tl.float32)
        for step in tl.range(start, tl.maximum(end, start + 1), disallow_acc_multi_buffer=True):
            outer = tl.where(step < end, step, -1)  # an empty group sums one step of zeros
            left = load_blocks(a, a_scales, outer, row_tile, 128)
            total = multiply_blocks(left, load_blocks(b, b_scales, outer, col_tile * (COLS // 128), COLS), total)
        store_halves(c, group, row_tile * 128, col_tile * COLS, M, N, total)


def mx_reduction(a: Microscaled, b: Microscaled, groups: Groups) -> torch.Tensor:
    """`ragged_reduction` of operands that are quantized by columns."""
    assert a.by_column is not None
    assert b.by_column is not None
    (rows, M), N, G, target = a.shape, b.shape[1], len(groups.offsets) - 1, current_target()
    c = a.by_column.new_empty(G, M, N, dtype=a.dtype)
    if c.numel() == 0 or rows == 0:
        return c.zero_()
    stores = describable(target, c)
    tile = mx_tile(c.dtype, N, stores)
    most = G * cdiv(M, 128) * cdiv(N, tile.cols)
    launch(
        mx_reduction_kernel, (min(most, target.processors) if target.descriptors else most,),
        *readable(a.by_column, 128, target.descriptors), *readable(b.by_column, tile.cols, target.descriptors),
        TensorDescriptor.from_tensor(c, [1, 128, tile.cols // 2]) if stores else strided(c),
        schedule(groups, rows, 128).offsets, G, M, N, tile.cols, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return c
