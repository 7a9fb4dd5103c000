"""The Triton kernels, one a file with its launcher. `anymoe.ops.plain` holds the same functions in plain PyTorch."""

from anymoe.kernels.activation_backward import activation_backward
from anymoe.kernels.combine import combine
from anymoe.kernels.device import fp8_dtypes
from anymoe.kernels.few import few_experts
from anymoe.kernels.hopper import gathers
from anymoe.kernels.hopper.rehearsal import rehearsal
from anymoe.kernels.norm import norm
from anymoe.kernels.norm_backward import norm_backward
from anymoe.kernels.packed import packed_linear
from anymoe.kernels.quantize_groups import quantize_groups
from anymoe.kernels.quantize_rows import quantize_rows
from anymoe.kernels.ragged_reduction import ragged_reduction, ragged_reduction_fp8
from anymoe.kernels.ragged_rows import ragged_rows, ragged_rows_activated
from anymoe.kernels.route import route
from anymoe.kernels.sort import sort
from anymoe.kernels.spread import spread
from anymoe.kernels.zero_tail import zero_tail

__all__ = [
    "activation_backward",
    "combine",
    "few_experts",
    "fp8_dtypes",
    "gathers",
    "norm",
    "norm_backward",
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
