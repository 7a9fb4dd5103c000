"""FP8 quantizing with row-wise scales, and the grouped product of quantized operands."""

from anymoe.ops.quantize import quantize_groups, quantize_rows, scaled_grouped_mm

__all__ = ["quantize_groups", "quantize_rows", "scaled_grouped_mm"]
