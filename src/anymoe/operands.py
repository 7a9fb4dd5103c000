"""The forms that a GEMM's operand takes, other than a plain tensor, and the ways in which its rows are grouped."""

from typing import Annotated, NamedTuple

import torch

DIALECTS = {"e4m3fn": torch.float8_e4m3fn, "e4m3fnuz": torch.float8_e4m3fnuz}
SMALLEST_AMAX = 1e-12  # stands in for the largest value of an all-zero block, so that its scale is not 0
MX = torch.float8_e8m0fnu  # where a type of FP8 is asked for, this one stands for MXFP8, whose scales have it
BLOCK_VALUES, BLOCK_BYTES = 128 * 128, 128 * 132  # in a block of a `Microscaled`
SHORT = 64  # rows in the tiles of groups that are no longer than this

# What a step's plan must not depend on: all but the last of a tensor's several sizes, or a number's value.
VARIES = object()
Batch = Annotated[torch.Tensor, VARIES]
Count = Annotated[int, VARIES]
Factor = Annotated[float, VARIES]


class Groups(NamedTuple):
    """Consecutive groups of rows. Both tensors are int32."""

    offsets: torch.Tensor  # [G + 1]: where each group starts, and where the last one ends
    tiles: torch.Tensor | None = (
        None  # the same for their tiles of `tile_height`; then each one's group, start and rows
    )


class Sorted(NamedTuple):
    """The slots (token, choice) sorted into rows by expert, the skipped ones last. All int32."""

    order: Batch  # [T*k]: each row's slot. It may be cut short of skipped ones, to T rows at the least
    inverse: Batch  # [T,k]: each slot's row, or -1 if it is skipped
    offsets: torch.Tensor
    tiles: Batch

    @property
    def groups(self) -> Groups:
        return Groups(self.offsets, self.tiles)

    def rows_of(self, tokens: torch.Tensor) -> "Gathered":
        return Gathered(tokens, self.order, self.inverse)


def tile_height(rows: int, groups: int) -> int:
    return SHORT if rows // groups <= SHORT else 2 * SHORT


def empty_sorted(ids: torch.Tensor, experts: int, rows: int | None) -> Sorted:
    rows = ids.numel() if rows is None else rows
    sizes = (rows,), ids.shape, (experts + 1,), (experts + 1 + 3 * (rows // SHORT + experts),)
    return Sorted(*[ids.new_empty(size, dtype=torch.int32) for size in sizes])


class Scaled(NamedTuple):
    """FP8 values, with one scale for each span that the product sums over."""

    values: torch.Tensor
    scales: torch.Tensor  # fp32: the operand is about values * scales
    dtype: torch.dtype  # of a product's result

    @property
    def shape(self) -> torch.Size:
        return self.values.shape


class Microscaled(NamedTuple):
    """Groups of rows in MXFP8, quantized for sums along each row, down each column, or both.

    Every group starts a new tile of 128 rows, and each tensor holds the bytes [tiles, blocks * BLOCK_BYTES]. A block is
    128 columns of a tile as e4m3fn [lines, the sum], padded with zeros, and then an E8M0 scale for each 32 along the
    sum. Scale s of line n is at `n % 32 * 16 + n // 32 * 4 + s`, which is how Blackwell's tensor cores take them.
    """

    by_row: torch.Tensor | None
    by_column: torch.Tensor | None
    shape: tuple[int, int]
    dtype: torch.dtype  # of a product's result


def empty_blocks(like: torch.Tensor, tiles: int, width: int) -> torch.Tensor:
    """The columns that pad the last block are zeros already."""
    new = like.new_zeros if width % 128 or not width else like.new_empty
    return new(tiles, max(1, -(-width // 128)) * BLOCK_BYTES, dtype=torch.uint8)


def empty_microscaled(
    like: torch.Tensor, rows: int, width: int, groups: int, by_row: bool, by_column: bool
) -> Microscaled:
    first, second = (empty_blocks(like, rows // 128 + groups, width) if made else None for made in (by_row, by_column))
    return Microscaled(first, second, (rows, width), like.dtype)


class Gathered(NamedTuple):
    """Rows in expert order that have not been copied: row r is `tokens[order[r] // k]`."""

    tokens: torch.Tensor
    order: torch.Tensor
    inverse: torch.Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.order.shape[0], self.tokens.shape[1]


class Shuffled(NamedTuple):
    """Rows whose columns are in the order in which Hopper's packed product decodes its weights."""

    values: torch.Tensor
    planes: int  # of that product's format

    @property
    def shape(self) -> torch.Size:
        return self.values.shape


class LowRank(NamedTuple):
    """A further step of a product's sum: `rows @ factor[g]`, for rows [M, r padded] and a factor [G,r,N]."""

    rows: torch.Tensor
    factor: torch.Tensor  # with any strides, and of any float dtype


Rows = torch.Tensor | Gathered
Operand = torch.Tensor | Scaled | Gathered


def unpack(operand: Operand) -> tuple[torch.Tensor, torch.Tensor | None, torch.dtype]:
    """The tensor that holds the values, the scales if there are any, and the dtype of a product."""
    if isinstance(operand, Scaled):
        return operand
    tensor = operand.tokens if isinstance(operand, Gathered) else operand
    return tensor, None, tensor.dtype


def padded_rank(rank: int) -> int:
    """How many columns a `LowRank`'s rows have: whole steps of a tensor core."""
    return -(-rank // 16) * 16


def empty_in_order_of(factor: torch.Tensor) -> torch.Tensor:
    """Without gaps, and with its three dimensions in the same order in memory."""
    first = max(range(3), key=factor.stride)
    moved = factor.movedim(first, 0)
    if moved.stride(1) < moved.stride(2):
        return factor.new_empty(moved.mT.shape).mT.movedim(0, first)
    return factor.new_empty(moved.shape).movedim(0, first)


def source(rows: Rows | Shuffled) -> tuple[torch.Tensor, torch.Tensor | None, int]:
    """For a kernel that can gather: the tensor to read, the order or None, and k."""
    if isinstance(rows, Gathered):
        return rows.tokens, rows.order, rows.inverse.shape[1]
    return rows.values if isinstance(rows, Shuffled) else rows, None, 1


MOST_REQUESTS = 512  # in one batch of attention


class Pages(NamedTuple):
    """Where a batch's requests are, in its rows and in the cache. Both tensors are int32."""

    table: Batch  # [N]: the pages of all the requests, each one's in order
    requests: Batch  # [R,4]: first row, rows, length with those rows, and place in the table. They cover all rows
    decoding: bool  # whether each has just one row


class Sight(NamedTuple):
    """What a token attends to, among those up to itself."""

    scale: float
    window: int = 0  # only this many, if not 0
    chunked: bool = False  # the windows stand still
    sinks: torch.Tensor | None = None  # [heads]: a score that takes its share of the softmax, and has no value


class Rotation(NamedTuple):
    """What happens to each head of the queries and keys: an RMSNorm, then the rotary embedding. Each is optional."""

    cos: Batch | None = None  # [T,n]. Column i turns with column n + i, and those from 2n on stay
    sin: Batch | None = None
    q_gain: torch.Tensor | None = None  # [D]
    k_gain: torch.Tensor | None = None
    eps: float = 0.0


SPLITMIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # the multipliers of the sampler's generator


class Steering(NamedTuple):
    """Tables [slots,V], for the requests that need them."""

    bias: torch.Tensor  # fp32
    seen: torch.Tensor  # int32: twice a token's count in the answer, and one more if it is in the prompt
    allowed: torch.Tensor  # uint8: by a grammar
