"""Each launcher of `anymoe.kernels` in plain PyTorch, under the same name: the path that CPU tensors take."""

from anymoe.ops.plain.activation import activate, activation_backward, fused_backward_for, mx_activation_backward
from anymoe.ops.plain.attention import attend, store_keys
from anymoe.ops.plain.dispatch import pack_routing, scatter_rows, unpack_routing
from anymoe.ops.plain.gemm import (
    bias_dots,
    compile_ahead,
    decoder_for,
    dense,
    gathers,
    group_sums,
    invariant,
    mx_reduction,
    mx_rows,
    packed_linear,
    packed_rows,
    ragged_reduction,
    ragged_reduction_fp8,
    ragged_rows,
    zero_tail,
)
from anymoe.ops.plain.low_rank import factor_gradient, narrow_rows, weigh
from anymoe.ops.plain.matvec import matvec
from anymoe.ops.plain.mx import check_mxfp8, mx_quantize
from anymoe.ops.plain.norm import norm_backward, norm_forward
from anymoe.ops.plain.quantize import fp8_dtypes, quantize_groups, quantize_rows, quantize_stack
from anymoe.ops.plain.routing import combine, groups_from_ends, route, route_backward, sort, spread
from anymoe.ops.plain.sample import sample
