"""From a block's largest magnitude to its FP8 scale. The rule is torchao's, whose scales are our reciprocals."""

import triton
import triton.language as tl

from anymoe.kernels.addressing import at, dot, span
from anymoe.operands import SMALLEST_AMAX

_SMALLEST = tl.constexpr(SMALLEST_AMAX)


@triton.jit
def magnitude(x):
    """|x| as an int32 of the same order. NaN is the largest, so a maximum keeps it, and integer atomics can take it."""
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def multiplier_and_scale(largest, FP8: tl.constexpr, POWER_OF_TWO: tl.constexpr):
    """The factor that takes the `largest` magnitude to the top of the FP8 type, and its reciprocal.

    No product passes the top by more than a rounding error of fp32, so the cast needs no clamp.
    """
    amax = largest.to(tl.float32, bitcast=True)
    one = tl.full(amax.shape, 1.0, tl.float32)
    multiplier = tl.div_rn(
        one * (240.0 if tl.float8e4b8 == FP8 else 448.0), tl.where(amax < _SMALLEST, _SMALLEST, amax)
    )
    if POWER_OF_TWO:
        rounded = (multiplier.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        multiplier = tl.where(amax == amax, rounded, amax)
    return multiplier, tl.div_rn(one, multiplier)


@triton.jit
def accumulate(a, b, total, PRECISION: tl.constexpr):
    """`dot`, or "by_steps": this step's sum alone, added to the total in fp32.

    Triton would fold a plain addition back into the product, and ignores `max_num_imprecise_acc` on Ada.
    """
    return tl.fma(dot(a, b, None, "ieee"), 1.0, total) if PRECISION == "by_steps" else dot(a, b, total, PRECISION)


@triton.jit
def scale_product(block, row_scales, rows, rows_inside, col_scales, cols, cols_inside):
    """Undo both operands' scaling. Each `scales` is (pointer, stride)."""
    block *= tl.load(row_scales[0] + at(rows, row_scales[1]), rows_inside, other=0.0)[:, None]
    return block * tl.load(col_scales[0] + at(cols, col_scales[1]), cols_inside, other=0.0)[None, :]


@triton.jit(do_not_specialize=["count"])
def scales_kernel(largest, multipliers, scales, q, count, POWER_OF_TWO: tl.constexpr, BLOCK: tl.constexpr):
    """`multiplier_and_scale` for each of `count` magnitudes. q gives the FP8 type."""
    index = span(tl.program_id(0), BLOCK)
    found = tl.load(largest + index, index < count, other=0)
    multiplier, scale = multiplier_and_scale(found, q.dtype.element_ty, POWER_OF_TWO)
    tl.store(multipliers + index, multiplier, index < count)
    tl.store(scales + index, scale, index < count)
