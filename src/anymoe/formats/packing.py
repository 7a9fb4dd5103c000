"""Quantizes weights by rounding to the nearest code."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anymoe.formats.codes import find_format
from anymoe.formats.packed import Packed

_E4M3_MAX, _E2M1_MAX = 448.0, 6.0
_TINY = torch.finfo(torch.float32).tiny


def _e2m1(x: Tensor) -> Tensor:
    """Bytes [N,K/2] for x [N,blocks,block]. Each range of equal spacing adds its steps; ties go to the even code."""
    size = x.abs()
    code = (size * 2).clamp_(max=4).round_() + (size - 2).clamp_(0, 2).round_() + (size > 5)
    code = code.to(torch.uint8).add_(x.signbit(), alpha=8).flatten(1)
    return code[:, ::2] | code[:, 1::2] << 4


def _nvfp4(w: Tensor) -> tuple[Tensor, ...]:
    blocks = w.unflatten(1, (-1, 16))
    largest = blocks.abs().amax(2, keepdim=True)
    global_scales = (largest.amax(1, keepdim=True) / (_E4M3_MAX * _E2M1_MAX)).clamp(min=_TINY)
    scales = (largest / _E2M1_MAX / global_scales).clamp(2**-9, _E4M3_MAX).to(torch.float8_e4m3fn)
    return _e2m1(blocks / scales.float() / global_scales), scales.view(torch.uint8).flatten(1), global_scales.flatten()


def _powers_of_two(blocks: Tensor, largest: float) -> tuple[Tensor, Tensor]:
    """Each block over the least power of two that brings it within `largest`, and those powers as E8M0 bytes."""
    bits = (blocks.abs().amax(2, keepdim=True) / largest).view(torch.int32)
    exponents = ((bits + 0x7FFFFF) >> 23).clamp(min=1)
    return blocks / (exponents << 23).view(torch.float32), exponents.to(torch.uint8).flatten(1)


def _mxfp4(w: Tensor) -> tuple[Tensor, ...]:
    """A block's largest weight lands in (3.5, 7], so none is clipped by much."""
    scaled, scales = _powers_of_two(w.unflatten(1, (-1, 32)), 7)
    return _e2m1(scaled), scales


def _mxfp8(w: Tensor) -> tuple[Tensor, ...]:
    scaled, scales = _powers_of_two(w.unflatten(1, (-1, 32)), _E4M3_MAX)
    return scaled.clamp_(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8).flatten(1), scales


def _int4(w: Tensor) -> tuple[Tensor, ...]:
    """The scale is the least that keeps a block between -8 and 7."""
    blocks = w.unflatten(1, (-1, 32))
    scales = torch.maximum(blocks / 7, blocks / -8).amax(2, keepdim=True).clamp(min=_TINY).bfloat16()
    codes = (blocks / scales).round_().clamp_(-8, 7).add_(8).to(torch.uint8).flatten(1)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales.flatten(1)


def _fp8_block(w: Tensor) -> tuple[Tensor, ...]:
    N, K = w.shape
    blocks = F.pad(w, (0, -K % 128)).unflatten(1, (-1, 128))
    scales = (blocks.abs().amax(2, keepdim=True) / _E4M3_MAX).clamp(min=_TINY)
    codes = (blocks / scales).clamp_(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes.view(N, -1)[:, :K], scales.flatten(1)


@torch.no_grad()
def pack(weight: Tensor, format: str) -> Packed:
    """Quantize weights [E,N,K] to "nvfp4", "mxfp4", "int4", "fp8_block" or "mxfp8", on their device.

    Every row is packed on its own, so a part of the weights packs to the same bytes as it does within the whole.
    """
    kind = find_format(format)
    if not isinstance(weight, Tensor) or not weight.is_floating_point() or weight.itemsize < 2:
        got = getattr(weight, "dtype", type(weight).__name__)
        raise TypeError(f"weight is {got}, but must be a tensor of floats of 16 bits or more")
    if weight.ndim != 3 or not weight.numel():
        raise ValueError(f"weight has shape {list(weight.shape)}, but must be [E,N,K] and not empty")
    E, N, K = weight.shape
    if K % kind.multiple:
        raise ValueError(f"weight has rows of {K}, but {format} needs a multiple of {kind.multiple}")

    parts = [
        weight.new_empty(E, N, K // kind.per_byte, dtype=torch.uint8),
        weight.new_empty(E, N, -(-K // kind.block), dtype=kind.scale_dtype),
        *[weight.new_empty(E, N, dtype=torch.float32)] * (format == "nvfp4"),
    ]
    if not weight.is_meta:
        if not all(bound.isfinite() for bound in (weight.amin(), weight.amax())):
            raise ValueError("weight holds NaN or infinity, but must be finite")
        encode = {"nvfp4": _nvfp4, "mxfp4": _mxfp4, "int4": _int4, "fp8_block": _fp8_block, "mxfp8": _mxfp8}[format]
        for expert in range(E):  # one at a time, since encoding takes several times the memory
            for part, value in zip(parts, encode(weight[expert].float().contiguous()), strict=True):
                part[expert] = value
    return Packed(format, *parts)
