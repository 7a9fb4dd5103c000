"""Turns packed codes into floats inside a kernel: portably, or two at a time in PTX.

Both move a code's bits to the low end of a wider float's exponent, where subnormal codes stay subnormal, and multiply
by the difference of the two biases. Neither needs FP8 or FP4 hardware, and neither knows NaN, which `Packed` refuses.
"""

import itertools

import torch
import triton
import triton.language as tl

from anymoe.targets import Target


def has_fast_decoder(target: Target, dtype: torch.dtype) -> bool:
    """The PTX needs bf16 arithmetic, which starts at sm_80, as TF32 does."""
    return target.backend == "cuda" and target.tf32 and dtype == torch.bfloat16 and not triton.knobs.runtime.interpret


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
def scale_value(scale, FORMAT: tl.constexpr):
    """A block's scale in fp32."""
    if FORMAT == "nvfp4":
        scale = e4m3(scale)
    elif FORMAT == "mxfp4":  # 0 is 2^-127, a subnormal
        scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def repeated(scales, TIMES: tl.constexpr):
    """Each column that many times over."""
    ROWS: tl.constexpr = scales.shape[0]
    COLS: tl.constexpr = scales.shape[1]
    return scales[:, :, None].broadcast_to(ROWS, COLS, TIMES).reshape(ROWS, COLS * TIMES)


def _ptx(*steps: str) -> tl.constexpr:
    """Results go to registers of their own first, since an output may share one with an input."""
    outputs = [f"mov.b32 ${out}, r{out}" for out in range(4) if any(f" r{out}," in step for step in steps)]
    start = [".reg .b32 t, high, bias, scale, signs, r<4>", "mov.b32 signs, 0x80008000"]  # as an addend, -0
    return tl.constexpr("{ " + "; ".join([*start, *steps, *outputs]) + "; }")


def _times(out: str, x: str, factor: str) -> str:
    return f"fma.rn.bf16x2 {out}, {x}, {factor}, signs"


def _nibbles(*finish: str) -> list[str]:
    """An integer multiply copies a nibble both to bf16's sign and to its lowest exponent bits: the code / 2^126."""
    steps = ["shr.u32 high, $4, 8"]
    for out, (word, shift) in enumerate(itertools.product(("$4", "high"), (0, 4))):
        steps += [f"and.b32 t, {word}, {0x000F000F << shift}", f"mul.lo.u32 t, t, {0x1040 >> shift}"]
        steps += ["and.b32 t, t, 0x81C081C0", *finish, _times(f"r{out}", "t", "scale")]
    return steps


# The scale comes as its value / 2^120. Times 2^119 twice, it takes as much of the codes' 2^126 as it has room for.
_NVFP4 = _ptx("mov.b32 bias, 0x7B007B00", _times("t", "$5", "bias"), _times("scale", "t", "bias"), *_nibbles())
_MXFP4 = _ptx("mov.b32 bias, 0x7E807E80", "mov.b32 scale, $5", *_nibbles(_times("t", "t", "bias")))
_FP8 = _ptx(
    "mov.b32 bias, 0x7B807B80",  # 2^120
    *("shl.b32 t, $2, 4", "and.b32 t, t, 0x07F007F0", "shl.b32 high, $2, 8", "lop3.b32 t, high, signs, t, 0xEA"),
    _times("r0", "t", "bias"),
    *("shr.u32 t, $2, 4", "and.b32 t, t, 0x07F007F0", "lop3.b32 t, $2, signs, t, 0xEA"),  # 0xEA is a & b | c
    _times("r1", "t", "bias"),
)


@triton.jit
def fp4_planes(words, scales, FORMAT: tl.constexpr, DTYPE: tl.constexpr, FAST: tl.constexpr):
    """The four scaled weights of each int16 word, as four blocks. NVFP4's are 256 times too small if FAST."""
    TIMES: tl.constexpr = words.shape[1] // scales.shape[1]
    if FAST:
        if FORMAT == "nvfp4":
            bits = scales.to(tl.int8, bitcast=True).to(tl.int32) << 4 & 0x87F0
        else:
            bits = tl.maximum(scales.to(tl.int32) << 7, 1 << 6)
        operands = [words, repeated(bits.to(tl.int16), TIMES)]
        CODE: tl.constexpr = _NVFP4 if FORMAT == "nvfp4" else _MXFP4
        planes = tl.inline_asm_elementwise(CODE, "=r,=r,=r,=r,r,r", operands, (tl.bfloat16,) * 4, True, 2)
    else:
        values = repeated(scale_value(scales, FORMAT), TIMES)
        planes = ()
        for plane in tl.static_range(4):
            planes += ((e2m1(words >> 4 * plane) * values).to(DTYPE),)
    return planes


@triton.jit
def fp8_planes(words, DTYPE: tl.constexpr, FAST: tl.constexpr):
    """The two codes of each int16 word, as two blocks."""
    if FAST:
        planes = tl.inline_asm_elementwise(_FP8, "=r,=r,r", [words], (tl.bfloat16,) * 2, True, 2)
    else:
        planes = e4m3(words).to(DTYPE), e4m3(words >> 8).to(DTYPE)
    return planes
