"""Quantizes one expert with scales as coarse as the makers' layouts have. `pack` scales every row on its own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anymoe.formats import Packed, pack
from anymoe.formats.codes import FORMATS
from anymoe.models.export.schemes import TILE, Scheme

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def choose_scheme(format: str, hidden: int, intermediate: int) -> Scheme:
    """vLLM and SGLang run FP8 experts by block only if the blocks are whole."""
    if format == "fp8_block":
        return Scheme(format, "channel" if hidden % TILE or intermediate % TILE else "block")
    return Scheme(format, "tensor_group" if format == "nvfp4" else "group", FORMATS[format].block)


def encode(weight: Tensor, scheme: Scheme) -> Packed:
    """fp32 [N,K] as [1,N,K]. Gate and up come together, since the engines keep one global scale for both."""
    N, K = weight.shape
    if scheme.format == "nvfp4":
        row = pack(weight.reshape(1, 1, -1), "nvfp4")
        assert row.global_scales is not None
        factor = 1 / (1 / row.global_scales)  # which is stored as its reciprocal
        return Packed("nvfp4", row.codes.view(1, N, -1), row.scales.view(1, N, -1), factor.expand(1, N))
    if scheme.format != "fp8_block":
        return pack(weight[None], scheme.format)
    if scheme.strategy == "block":
        largest = F.max_pool2d(weight.abs()[None], TILE)[0].repeat_interleave(TILE, 0)
    else:
        largest = weight.abs().amax(1, keepdim=True).expand(N, -(-K // TILE))
    scales = (largest / _LARGEST).clamp(min=torch.finfo(torch.float32).tiny)
    codes = (weight / scales.repeat_interleave(TILE, 1)[:, :K]).clamp_(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
    return Packed("fp8_block", codes.view(torch.uint8)[None], scales[None])
