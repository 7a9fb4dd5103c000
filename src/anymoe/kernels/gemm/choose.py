"""Chooses the kernel and the tile of every grouped product, as a pure function of the problem and the target."""

from typing import NamedTuple

import torch

from anymoe.activation import Epilogue
from anymoe.formats.codes import FORMATS, Codes
from anymoe.kernels.addressing import aligned, describable, next_power_of_2
from anymoe.kernels.device import current_target, real_target
from anymoe.kernels.gemm import hopper
from anymoe.kernels.packed.dequantize import has_fast_decoder
from anymoe.kernels.tiles import Tile, tiles_of
from anymoe.operands import SHORT

_WIDEST_GATHER = 1536


class Choice(NamedTuple):
    """A portable kernel's tile and load path. Where a product has none, Hopper's own kernel takes it."""

    tile: Tile
    descriptors: bool


def on_hopper(dtype: torch.dtype, rows: int, cols: int) -> bool:
    """Whether its kernel suits groups whose results are about [rows, cols]. Descriptors must reach them, too."""
    here = hopper.ENABLED and current_target().name == real_target().name == "sm_90"
    return here and dtype.itemsize == 2 and cols > 128 and rows > SHORT


def gathers(tokens: torch.Tensor, rows: int, cols: int) -> bool:
    """Whether to leave tokens uncopied for such a product. A gather slows it by a share, and a copy by a fixed time."""
    pays = cols <= _WIDEST_GATHER and on_hopper(tokens.dtype, rows, cols)
    return pays and describable(current_target(), tokens) and aligned(tokens)


def for_rows(
    tensors: tuple[torch.Tensor, ...], rows: int, cols: int, epilogue: Epilogue, k_contiguous: bool, adds: bool
) -> Choice | None:
    """For `ragged_rows`, from its operands and then its results. A group has about `rows` rows."""
    dtype, descriptors = tensors[0].dtype, describable(current_target(), *tensors)
    in_halves = not epilogue.gated or (epilogue.paired and k_contiguous)  # the only gate that Hopper's kernel fuses
    if descriptors and in_halves and not adds and on_hopper(dtype, rows, cols):
        return None
    tile = gemm_tile(dtype, tensors[-1].dtype, rows, cols, descriptors or aligned(*tensors))
    if adds:  # a sum of a few terms, so the time goes into the result, which it reads as well
        return Choice(Tile(tile.rows, min(tile.cols, 64), 16, tile.rows // 16, 2), False)
    return Choice(tile, descriptors)


def for_reduction(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> Choice | None:
    """For `ragged_reduction`."""
    descriptors, (_, rows, cols) = describable(current_target(), a, b, c), c.shape
    if descriptors and on_hopper(c.dtype, rows, cols):
        return None
    return Choice(gemm_tile(c.dtype, c.dtype, rows, cols, descriptors or aligned(a, b, c)), descriptors)


def gemm_tile(dtype: torch.dtype, result: torch.dtype, rows: int, cols: int, wide_loads: bool) -> Tile:
    """The tile for one group's result of about [rows, cols]."""
    full = tile = tiles_of(current_target()).gemm
    if torch.float32 in (dtype, result) or not wide_loads:  # operands or their addresses crowd the registers
        tile = Tile(64, 64, 16 if dtype == torch.float32 else 32, 4, tile.stages)
    if rows <= SHORT:  # bound by reading the weights, where more and smaller programs do better
        tile = tile._replace(rows=SHORT, cols=min(tile.cols, 128))
    tile = tile._replace(cols=min(tile.cols, max(32, next_power_of_2(cols))))
    if tile != full and tile.rows * tile.cols <= 64 * 128:
        tile = tile._replace(warps=4)
    return tile._replace(depth=2 * tile.depth) if dtype.itemsize == 1 and wide_loads else tile


def stays_packed(rows: int, b: Codes) -> bool:
    """Whether to multiply by b [G,K,N] as it is. Each further tile of a group's rows decodes its weights again."""
    return b.transposed and b.codes.numel() > 0 and 0 < rows <= 128 * len(b.codes)


def packed_tile(dtype: torch.dtype, rows: int, b: Codes) -> Tile:
    """For weights that stay packed. The fast decoder takes them in pairs; singly they fill the registers."""
    target, planes, groups = current_target(), FORMATS[b.format].planes, len(b.codes)
    stages, fast = min(3, tiles_of(target).few_rows.stages), has_fast_decoder(target, dtype)
    if dtype == torch.float32:
        return Tile(16, 32, 16 * planes, 4, stages)
    if rows > max(16, 12 * groups):
        return Tile(64 if rows > max(32, 24 * groups) else 32, 64, 128 if fast else 32 * planes, 4, stages)
    if not fast:
        return Tile(16, 64, 32 * planes, 4, stages)
    height = 8 if rows <= max(8, 4 * groups) else 16
    return Tile(height, 32, 256, 2, stages) if planes == 4 else Tile(height, 64, 128, 4, stages + 1)
