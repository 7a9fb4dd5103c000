"""The Triton kernels and their launchers. `anymoe.ops.plain` holds the same functions in plain PyTorch."""

from anymoe.kernels.attention.paged import attend
from anymoe.kernels.attention.store import store_keys
from anymoe.kernels.decode.choose import decoder_for
from anymoe.kernels.decode.matvec import matvec
from anymoe.kernels.device import fp8_dtypes
from anymoe.kernels.exchange.dispatch import pack_routing, scatter_rows, unpack_routing
from anymoe.kernels.fp8.mx.choose import check_mxfp8
from anymoe.kernels.fp8.mx.gemm import mx_reduction, mx_rows
from anymoe.kernels.fp8.mx.quantize import mx_quantize
from anymoe.kernels.fp8.quantize_groups import quantize_groups
from anymoe.kernels.fp8.quantize_rows import quantize_rows
from anymoe.kernels.fp8.quantize_stripes import quantize_stack
from anymoe.kernels.gemm.activation_backward import activation_backward, fused_backward_for, mx_activation_backward
from anymoe.kernels.gemm.bias import bias_dots, group_sums
from anymoe.kernels.gemm.choose import gathers, invariant
from anymoe.kernels.gemm.dense import dense
from anymoe.kernels.gemm.ragged_reduction import ragged_reduction, ragged_reduction_fp8
from anymoe.kernels.gemm.ragged_rows import ragged_rows
from anymoe.kernels.gemm.zero_tail import zero_tail
from anymoe.kernels.launch import can_plan, compile_ahead, make_plan
from anymoe.kernels.low_rank.gradient import factor_gradient, weigh
from anymoe.kernels.low_rank.narrow import narrow_rows
from anymoe.kernels.norm.backward import norm_backward
from anymoe.kernels.norm.forward import norm_forward
from anymoe.kernels.packed.gemm import packed_linear, packed_rows
from anymoe.kernels.routing.combine import combine
from anymoe.kernels.routing.schedule import groups_from_ends
from anymoe.kernels.routing.sort import sort
from anymoe.kernels.routing.spread import spread
from anymoe.kernels.routing.top_k import route
from anymoe.kernels.routing.top_k_backward import route_backward
from anymoe.kernels.sample import sample
