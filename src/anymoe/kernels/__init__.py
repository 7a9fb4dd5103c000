"""The Triton kernels, one a file with its launcher. `anymoe.ops.plain` holds the same functions in plain PyTorch."""

from anymoe.kernels.decode.choose import few_experts
from anymoe.kernels.decode.packed import packed_linear
from anymoe.kernels.device import fp8_dtypes
from anymoe.kernels.fp8.quantize_groups import quantize_groups
from anymoe.kernels.fp8.quantize_rows import quantize_rows
from anymoe.kernels.gemm.activation_backward import activation_backward
from anymoe.kernels.gemm.hopper import gathers
from anymoe.kernels.gemm.hopper.rehearsal import rehearsal
from anymoe.kernels.gemm.ragged_reduction import ragged_reduction, ragged_reduction_fp8
from anymoe.kernels.gemm.ragged_rows import ragged_rows, ragged_rows_activated
from anymoe.kernels.gemm.zero_tail import zero_tail
from anymoe.kernels.norm.backward import norm_backward
from anymoe.kernels.norm.forward import norm_forward
from anymoe.kernels.routing.combine import combine
from anymoe.kernels.routing.sort import sort
from anymoe.kernels.routing.spread import spread
from anymoe.kernels.routing.top_k import route

__all__ = [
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
