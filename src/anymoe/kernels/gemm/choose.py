"""Chooses the kernel and the tile of every grouped product, as a pure function of the problem and the target."""

from typing import NamedTuple

import torch

from anymoe.activation import IDENTITY, Epilogue
from anymoe.formats.codes import FORMATS, Codes, Stack
from anymoe.invariance import is_invariant
from anymoe.kernels.addressing import aligned, describable, next_power_of_2
from anymoe.kernels.device import current_target, dot_precision, real_target
from anymoe.kernels.gemm import hopper
from anymoe.kernels.launch import setting
from anymoe.kernels.tiles import Tile, tiles_of
from anymoe.operands import SHORT

_WIDEST_GATHER = 1536
_MANY = 2 * SHORT  # rows in a group, for which a pinned tile is chosen


class Choice(NamedTuple):
    """A portable kernel's tile and load path. Where a product has none, Hopper's own kernel takes it."""

    tile: Tile
    descriptors: bool
    specialized: bool = False  # separate warps load, multiply and store


def invariant() -> bool:
    return setting(is_invariant)


def _tiles_agree(dtype: torch.dtype) -> bool:
    """Hopper's instructions of every size add 16-bit products alike, sixteen at a time. No others were compared."""
    return current_target().name == "sm_90" and dtype.itemsize == 2


def pinned(dtype: torch.dtype) -> bool:
    """Whether invariance needs one kernel and one tile for any number of rows."""
    return invariant() and not _tiles_agree(dtype)


def _hopper_takes(dtype: torch.dtype) -> bool:
    return hopper.ENABLED and current_target().name == real_target().name == "sm_90" and dtype.itemsize == 2


def on_hopper(dtype: torch.dtype, rows: int, cols: int) -> bool:
    """Whether its kernel suits groups whose results are about [rows, cols]. Descriptors must reach them, too."""
    return _hopper_takes(dtype) and cols > 128 and rows > SHORT


def gathers(tokens: torch.Tensor, rows: int, b: Stack) -> bool:
    """Whether to leave tokens uncopied for a product with b. A gather slows it by a share, a copy by a fixed time."""
    if isinstance(b, Codes):
        return True
    pays = b.shape[2] <= _WIDEST_GATHER and on_hopper(tokens.dtype, rows // len(b), b.shape[2])
    return pays and describable(current_target(), tokens) and aligned(tokens)


def for_rows(
    tensors: tuple[torch.Tensor, ...],
    rows: int,
    cols: int,
    epilogue: Epilogue,
    k_contiguous: bool,
    adapted: bool,
    biased: bool,
) -> Choice | None:
    """For `ragged_rows`, from its operands and then its results. A group has about `rows` rows."""
    dtype, result, descriptors = tensors[0].dtype, tensors[-1].dtype, describable(current_target(), *tensors)
    rows = _MANY if pinned(dtype) else rows
    in_halves = not epilogue.gated or (epilogue.paired and k_contiguous)  # the only gate that Hopper's kernel fuses
    if descriptors and in_halves and on_hopper(result, rows, cols) and (dtype == result or not adapted):
        return None
    choice = Choice(gemm_tile(dtype, result, rows, cols, descriptors or aligned(*tensors)), descriptors)
    # With separate warps, a bias overfills shared memory, two dots do not compile, and other activations spill.
    simple = epilogue == IDENTITY or (epilogue.paired and k_contiguous and not epilogue.limit)
    return _for_blackwell(choice, dtype) if simple and not (adapted or biased) else choice


def fuses_backward(grad: torch.Tensor, b: Stack, pre: torch.Tensor, epilogue: Epilogue) -> bool:
    """Whether Hopper's kernel for the activation's backward takes the product of grad's rows with b [G,K,N].

    It sums a routing weight's gradient in another order than the kernel for few rows, which invariance forbids.
    """
    if invariant():
        return False
    if not (isinstance(b, torch.Tensor) and epilogue.paired and on_hopper(b.dtype, pre.shape[0] // len(b), b.shape[2])):
        return False
    stored = b.mT if b.stride(1) == 1 else b
    return b.shape[2] % 16 == 0 and describable(current_target(), grad, stored) and aligned(pre)


def flattens(epilogue: Epilogue, k_contiguous: bool, adapted: bool, biased: bool) -> bool:
    """Whether a persistent `ragged_rows` makes one loop of its two.

    Triton 3.9 cannot compile such a loop with two sums in tensor memory and a bias.
    """
    two_sums = epilogue.paired and not k_contiguous
    return not (adapted or (two_sums and biased and current_target().tensor_memory))


def for_reduction(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> Choice | None:
    """For `ragged_reduction`."""
    descriptors, (_, rows, cols) = describable(current_target(), a, b, c), c.shape
    if descriptors and on_hopper(c.dtype, rows, cols):
        return None
    choice = Choice(gemm_tile(a.dtype, c.dtype, rows, cols, descriptors or aligned(a, b, c)), descriptors)
    return _for_blackwell(choice, a.dtype)


def _for_blackwell(choice: Choice, dtype: torch.dtype) -> Choice:
    """The form of Triton's own 16-bit kernels for GPUs with tensor memory."""
    target = current_target()
    if not (target.tensor_memory and real_target().tensor_memory and choice.descriptors and dtype.itemsize == 2):
        return choice
    return Choice(choice.tile._replace(stages=4), True, True) if choice.tile == tiles_of(target).gemm else choice


def chunk_rows(fp8: torch.dtype, c: torch.Tensor) -> int:
    """How many rows one step of an FP8 reduction into c sums."""
    _, rows, cols = c.shape
    return gemm_tile(fp8, c.dtype, rows, cols, describable(current_target(), c) or aligned(c)).depth


def sums_by_steps(dtype: torch.dtype) -> bool:
    """Whether a sum needs a second accumulator, outside the tensor cores.

    Ada's and Hopper's keep 14 bits of a sum of FP8 products, so a long one of like-signed terms stops growing.
    """
    return dtype.itemsize == 1 and current_target().name in ("sm_89", "sm_90")


def precision_of(dtype: torch.dtype) -> str:
    """For `accumulate`."""
    return "by_steps" if sums_by_steps(dtype) else dot_precision(current_target(), dtype)


def gemm_tile(dtype: torch.dtype, result: torch.dtype, rows: int, cols: int, wide_loads: bool) -> Tile:
    """The tile for one group's result of about [rows, cols]."""
    full = tile = tiles_of(current_target()).gemm
    if torch.float32 in (dtype, result) or not wide_loads:  # operands or their addresses crowd the registers
        tile = Tile(64, 64, 16 if dtype == torch.float32 else 32, 4, tile.stages)
    if rows <= SHORT:  # bound by reading the weights, where more and smaller programs do better
        tile = tile._replace(rows=SHORT, cols=min(tile.cols, 128))
    if sums_by_steps(dtype) and tile.cols > 128:
        tile = tile._replace(cols=128, stages=tile.stages + 1)
    tile = tile._replace(cols=min(tile.cols, max(32, next_power_of_2(cols))))
    if tile != full and tile.rows * tile.cols <= 64 * 128:
        tile = tile._replace(warps=4)
    return tile._replace(depth=2 * tile.depth) if dtype.itemsize == 1 and wide_loads else tile


def dense_tile(dtype: torch.dtype, rows: int, wide_loads: bool) -> Tile:
    """For `dense`. Few rows are bound by reading the weights, so they take long steps."""
    if rows <= SHORT and wide_loads and _tiles_agree(dtype):
        return Tile(16, 64, 256, 4, 4)
    return gemm_tile(dtype, dtype, _MANY, 128, wide_loads)


def narrow_tile(dtype: torch.dtype, rank: int) -> Tile:
    """For an adapter's products, whose one side is its rank."""
    stages = tiles_of(current_target()).few_rows.stages
    return Tile(SHORT, min(64, next_power_of_2(rank)), 32 if dtype == torch.float32 else 128, 4, min(stages, 3))


def packed_on_hopper(dtype: torch.dtype, rows: int, b: Codes, epilogue: Epilogue) -> bool:
    """Whether its own packed kernel takes the product of so many rows with b [G,K,N].

    A sum of one stage would be no loop. The code for all heights of tile then merges, and ptxas loses an operand in it.
    """
    G, K, N = b.shape
    whole = K % 64 == 0 and N % (128 if epilogue.gated else 64) == 0 and K > 128 and N > 0 and G * max(K, N) < 2**30
    return _hopper_takes(dtype) and whole and b.codes.data_ptr() % 16 == 0 and (invariant() or rows > 4 * G)


def hopper_packed_height(rows: int, groups: int) -> int:
    """A group should mostly fit one tile, since each further one decodes its weights again."""
    return SHORT if rows <= 48 * groups else 2 * SHORT


def packed_tile(dtype: torch.dtype, rows: int, b: Codes, in_pairs: bool) -> Tile:
    """For the portable packed kernel. Weights that are not decoded `in_pairs` fill the registers."""
    target, groups = current_target(), len(b.codes)
    rows = _MANY * groups if invariant() else rows  # its tiles differ in the order of their terms, on Hopper too
    stages, many = min(3, tiles_of(target).few_rows.stages), rows > max(16, 12 * groups)
    if dtype == torch.float32:
        return Tile(32 if many else 16, 32, 64, 4, stages)
    if many:
        tile = Tile(64 if rows > max(32, 24 * groups) else 32, 64, 128 if in_pairs and b.transposed else 64, 4, stages)
        if rows > 2 * SHORT * groups and target.name != "sm_90":
            tile = Tile(2 * SHORT, 128, 64, 8, stages)
    elif in_pairs and b.transposed:
        tile = Tile(8 if rows <= max(8, 4 * groups) else 16, 32, 256, 2, stages)
        if rows <= 16 and FORMATS[b.format].per_byte == 1:
            tile = tile._replace(depth=128, stages=stages + 1)
    else:
        tile = Tile(16, 64, 64, 4, stages)
    # Four warps would get Hopper's asynchronous instructions, and Triton lets a step overwrite the decoded weights that
    # those of the step before are still reading (triton-lang/triton#9433).
    return tile._replace(warps=min(2, tile.warps)) if target.name == "sm_90" else tile
