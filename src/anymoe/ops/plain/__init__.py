"""Each launcher of `anymoe.kernels` in plain PyTorch, under the same name: the path that CPU tensors take."""

from anymoe.ops.plain.activation import activate, activation_backward
from anymoe.ops.plain.gemm import (
    few_experts,
    gathers,
    packed_linear,
    ragged_reduction,
    ragged_reduction_fp8,
    ragged_rows,
    ragged_rows_activated,
    rehearsal,
    zero_tail,
)
from anymoe.ops.plain.norm import norm_backward, norm_forward
from anymoe.ops.plain.quantize import fp8_dtypes, quantize_groups, quantize_rows
from anymoe.ops.plain.routing import combine, route, sort, spread

__all__ = [
    "activate",
    "activation_backward",
    "combine",
    "few_experts",
    "fp8_dtypes",
    "gathers",
    "norm_backward",
    "norm_forward",
    "packed_linear",
    "quantize_groups",
    "quantize_rows",
    "ragged_reduction",
    "ragged_reduction_fp8",
    "ragged_rows",
    "ragged_rows_activated",
    "rehearsal",
    "route",
    "sort",
    "spread",
    "zero_tail",
]
