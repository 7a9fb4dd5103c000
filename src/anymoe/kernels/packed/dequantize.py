"""Turns packed codes into floats inside a kernel: portably, or two at a time in PTX.

Both move a float code's bits to the low end of a wider float's exponent, where subnormal codes stay subnormal, and
multiply by the difference of the two biases. Neither needs FP8 or FP4 hardware, and neither knows NaN, which `Packed`
refuses.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from anymoe.formats.codes import FORMATS, Codes
from anymoe.targets import Target


class Decoder(NamedTuple):
    """What a kernel is compiled for."""

    format: str
    planes: int  # weights in an int16 word
    block: int
    zeros: bool  # there are zero points
    pairs: str = ""  # how the PTX reads a code, or "" for the portable decoder
    splits: bool = False  # the PTX takes a scale as the sum of two 16-bit floats, since one would round it
    shortfall: float = 1.0  # it gives weights that are this many times too small


def decoder_of(stack: Codes, dtype: torch.dtype, target: Target | None, whole: bool = True) -> Decoder:
    """Without a target, the portable one. Unless `whole`, NVFP4's global scales are left for after the sum."""
    format, planes = stack.format, FORMATS[stack.format].planes
    portable = Decoder(format, planes, stack.block, format == "int4" and stack.extra is not None)
    # The PTX needs bf16 arithmetic, which starts at sm_80, as TF32 does. fp16 has no room for most formats' scales.
    fast = target and target.backend == "cuda" and target.tf32 and not triton.knobs.runtime.interpret
    if not (fast and (dtype == torch.bfloat16 or dtype == stack.scales.dtype == torch.float16)):
        return portable
    if format == "nvfp4" and not whole:
        return portable._replace(pairs="folded", shortfall=256.0)
    pairs = "int4" if format == "int4" else "e2m1" if planes == 4 else "e4m3"
    return portable._replace(pairs=pairs, splits=format == "nvfp4" or stack.scales.dtype not in (dtype, torch.uint8))


@triton.constexpr_function
def _ptx(code: str, kind: str, splits: bool, has_zeros: bool) -> str:
    """From two words and their `factors` to one pair of weights a plane."""
    planes = 2 if code == "e4m3" else 4
    words, scales, remainders, zeros = (f"${planes + place}" for place in (0, 1, 2, 2 + splits))

    def fma(out: str, x: str, factor: str, addend: str = "signs") -> str:  # as an addend, `signs` is -0
        return f"fma.rn.{kind}x2 {out}, {x}, {factor}, {addend}"

    bias = {"folded": 0x7B00, "e2m1": 0x7E80, "e4m3": 0x7B80, "int4": 0x3F80 if kind == "bf16" else 0x3C00}[code]
    whole = 0x43004300 if kind == "bf16" else 0x64006400  # 128, or in fp16 1024, whose lowest bits count in ones
    steps = [".reg .b32 t, u, high, bias, signs, scale, zero, r<4>", "mov.b32 signs, 0x80008000"]
    steps += [f"mov.b32 bias, {bias * 0x10001}", f"mov.b32 scale, {scales}", f"shr.u32 high, {words}, 8"]
    steps += [f"or.b32 zero, {zeros if has_zeros else 0x00080008}, {whole | 0x80008000}"]
    if code == "folded":  # the scale comes over 2^120. Times 2^119 twice, it takes what it can of the codes' 2^126
        steps += [fma("t", "scale", "bias"), fma("scale", "t", "bias")]
    for plane in range(planes):
        if code == "e4m3":  # each byte is widened with its sign, which a shift then leaves in the top bit
            steps += [f"prmt.b32 t, {words}, 0, {(0xA280, 0xB391)[plane]}", "mul.lo.u32 t, t, 16"]
            steps += ["and.b32 t, t, 0x87F087F0", fma("t", "t", "bias")]
        elif code == "int4":
            steps += [f"shr.u32 t, {words}, {4 * plane}", f"lop3.b32 t, t, 0x000F000F, {whole}, 0xEA"]  # a & b | c
            steps += [fma("t", "t", "bias", "zero")]
        else:  # an integer multiply copies a nibble both to the sign and to the lowest exponent bits: the code / 2^126
            shift = plane % 2 * 4
            steps += [f"and.b32 t, {'high' if plane > 1 else words}, {0x000F000F << shift}"]
            steps += [f"mul.lo.u32 t, t, {0x1040 >> shift}", "and.b32 t, t, 0x81C081C0"]
            steps += [fma("t", "t", "bias")] * (code == "e2m1")
        steps += [fma("u", "t", remainders)] * splits + [fma(f"r{plane}", "t", "scale", "u" if splits else "signs")]
    # Results go to registers of their own first, since an output may share one with an input.
    return "{ " + "; ".join([*steps, *(f"mov.b32 ${plane}, r{plane}" for plane in range(planes))]) + "; }"


@triton.constexpr_function
def _copies(dtype: tl.dtype, count: int) -> list[tl.dtype]:
    return [dtype] * count


@triton.jit
def e2m1(nibble):
    """fp32 from the low four bits of an integer."""
    bits = nibble.to(tl.uint16)
    return ((bits << 12 & 0x8000) | (bits << 9 & 0x0E00)).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def e4m3(byte):
    """fp32 from the low eight bits of an integer."""
    bits = byte.to(tl.uint16)
    return ((bits << 8 & 0x8000) | (bits << 7 & 0x3F80)).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def factors(scales, extra, HOW: tl.constexpr, DTYPE: tl.constexpr):
    """The scales [lines, blocks] as `dequantize` takes them: a tuple of fp32 blocks, or for the PTX of int16 ones.

    `extra` is None, INT4's zero points [lines, blocks], or NVFP4's global scales [lines, 1].
    """
    if HOW.format == "nvfp4":
        values = e4m3(scales) if extra is None else e4m3(scales) * extra
    elif scales.dtype == tl.uint8:  # 0 is 2^-127, a subnormal
        values = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        values = scales.to(tl.float32)

    if HOW.pairs == "":
        result = (values,)
    elif HOW.pairs == "folded":
        result = ((scales.to(tl.int8, bitcast=True).to(tl.int32) << 4 & 0x87F0).to(tl.int16),)
    elif HOW.format == "mxfp4" or HOW.format == "mxfp8":
        result = (tl.maximum(scales.to(tl.int32) << 7, 1 << 6).to(tl.int16),)
    else:
        rounded = scales if scales.dtype == DTYPE else values.to(DTYPE)
        result = (rounded.to(tl.int16, bitcast=True),)
        if HOW.splits:
            result += ((values - rounded.to(tl.float32)).to(DTYPE).to(tl.int16, bitcast=True),)
    if HOW.zeros:
        result += (extra.to(result[0].dtype),)
    return result


@triton.jit
def dequantize(words, scales, HOW: tl.constexpr, DTYPE: tl.constexpr):
    """The weights [lines, weights] of int16 words [lines, blocks, words], from the `factors` of their scales."""
    PLANES: tl.constexpr = HOW.planes
    operands = (words,)
    for nth in tl.static_range(len(scales)):
        operands += (scales[nth][:, :, None],)
    if HOW.pairs != "":
        PTX: tl.constexpr = _ptx(HOW.pairs, "bf16" if tl.bfloat16 == DTYPE else "f16", HOW.splits, HOW.zeros)
        KINDS: tl.constexpr = "=r," * HOW.planes + "r," * len(scales) + "r"
        planes = tl.inline_asm_elementwise(PTX, KINDS, operands, _copies(DTYPE, HOW.planes), True, 2)
    else:
        planes = ()
        for plane in tl.static_range(PLANES):
            if HOW.format == "int4":
                code = (words >> 4 * plane & 15).to(tl.float32) - (operands[2] if HOW.zeros else 8.0)
            else:
                code = e2m1(words >> 4 * plane) if HOW.planes == 4 else e4m3(words >> 8 * plane)
            planes += ((code * operands[1]).to(DTYPE),)
    if HOW.planes == 4:
        joined = tl.join(tl.join(planes[0], planes[2]), tl.join(planes[1], planes[3]))
    else:
        joined = tl.join(planes[0], planes[1])
    return joined.reshape(words.shape[0], words.shape[1] * words.shape[2] * HOW.planes)
