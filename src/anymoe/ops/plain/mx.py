"""MXFP8 operands, in the kernels' own layout."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anymoe.operands import BLOCK_BYTES, BLOCK_VALUES, Groups, Microscaled, Rows, empty_microscaled
from anymoe.ops.plain.routing import copied


def check_mxfp8() -> None:
    """Every device can round to it."""


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes of the values, and of a scale for each 32 along the last dimension. The rule is torchao's `RCEIL`."""
    spans = x.float().unflatten(-1, (x.shape[-1] // 32, 32))
    largest = spans.abs().amax(-1, keepdim=True)
    # 448 is 1.75 * 2^8, so a mantissa above 1.75 takes the next exponent.
    scales = ((largest.view(torch.int32) + 0x1FFFFF >> 23) - 8).clamp_(min=0)
    scales = scales.masked_fill_(largest.isinf(), 254).masked_fill_(largest.isnan(), 255).byte()
    values = (spans / _factors(scales.masked_fill(scales == 0, 127))).clamp_(-448, 448)
    return values.to(torch.float8_e4m3fn).view(torch.uint8).flatten(-2), scales.squeeze(-1)


def _factors(scales: Tensor) -> Tensor:
    return (scales.int() << 23).view(torch.float32).masked_fill(scales == 255, torch.nan)


def _dequantize(values: Tensor, scales: Tensor) -> Tensor:
    spans = values.view(torch.float8_e4m3fn).float().unflatten(-1, (scales.shape[-1], 32))
    return (spans * _factors(scales)[..., None]).flatten(-2)


def rounded(b: Tensor) -> Tensor:
    """[K,N] in fp32, as it is after quantizing along K."""
    return _dequantize(*_quantize(F.pad(b.T, (0, -len(b) % 32))))[:, : len(b)].T


def _places(groups: Groups) -> Tensor:
    """Each row's place when every group starts a new tile."""
    sizes = groups.offsets.diff().long()
    gaps = -sizes % 128
    shifts = (gaps.cumsum(0) - gaps).repeat_interleave(sizes)
    return shifts + torch.arange(len(shifts), device=sizes.device)


def mx_quantize(rows: Rows, groups: Groups, by_row: bool, by_column: bool) -> Microscaled:
    x, places = copied(rows), _places(groups)
    result = empty_microscaled(x, len(x), x.shape[1], len(groups.offsets) - 1, by_row, by_column)
    for blocks, transposed in ((result.by_row, False), (result.by_column, True)):
        if blocks is not None:
            blocks = blocks.unflatten(1, (-1, BLOCK_BYTES))
            padded = x.new_zeros(len(blocks) * 128, blocks.shape[1] * 128)
            padded[places, : x.shape[1]] = x[: len(places)]
            squares = padded.view(len(blocks), 128, -1, 128).transpose(1, 2)
            values, scales = _quantize(squares.mT if transposed else squares)
            torch.cat([values.flatten(2), scales.unflatten(2, (4, 32)).transpose(2, 3).flatten(2)], 2, out=blocks)
    return result


def mx_dequantize(operand: Microscaled, groups: Groups, by_column: bool) -> Tensor:
    """The groups' rows in fp32."""
    blocks = operand.by_column if by_column else operand.by_row
    assert blocks is not None
    values, scales = blocks.unflatten(1, (-1, BLOCK_BYTES)).tensor_split([BLOCK_VALUES], 2)
    scales = scales.unflatten(2, (32, 4, 4)).transpose(2, 3).flatten(2, 3)
    squares = _dequantize(values.unflatten(2, (128, 128)), scales)
    padded = (squares.mT if by_column else squares).transpose(1, 2).flatten(2).flatten(0, 1)
    return padded[_places(groups), : operand.shape[1]]
