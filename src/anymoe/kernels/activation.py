"""Activations inside kernels, and the weight columns that a tile needs for them. `ACT` is an `Epilogue`."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from anymoe.kernels.addressing import INTERPRETED, at, halves


@triton.jit
def tile_columns(col_tile, N, COLS: tl.constexpr, ACT: tl.constexpr):
    """Which of the N columns a tile computes, and which of them exist. A paired tile takes half from each half."""
    lane = tl.arange(0, COLS)
    if ACT.paired:
        HALF: tl.constexpr = COLS // 2
        within = col_tile * HALF + lane % HALF
        cols, inside = within + lane // HALF * (N // 2), within < N // 2
    else:
        cols = col_tile * COLS + lane
        inside = cols < N
    return cols, inside


@triton.jit
def add_bias(block, bias, group, cols, inside):
    if bias is not None:
        block += tl.load(bias[0] + at(group, bias[1]) + at(cols, bias[2]), inside, other=0.0).to(tl.float32)[None, :]
    return block


@triton.jit
def gate_and_up(block, ACT: tl.constexpr):
    if ACT.interleaved:
        gate, up = block.reshape(block.shape[0], block.shape[1] // 2, 2).split()
    else:
        gate, up = halves(block)
    return gate, up


@triton.jit
def _sigmoid(x):
    """On Hopper without `tl.sigmoid`'s care for subnormals, which takes more registers than its kernels have.

    On Blackwell this assembly would send a whole tile through shared memory, where it does not fit.
    """
    ASM: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
    if not INTERPRETED and cuda_capability_geq(9) and not cuda_capability_geq(10):
        value = tl.inline_asm_elementwise(ASM, "=r,r", [-1.4426950408889634 * x], tl.float32, is_pure=False, pack=1)
    else:
        value = tl.sigmoid(x)
    return value


@triton.jit
def gate_term(x, ACT: tl.constexpr):
    """`f(min(x, limit))` and its derivative. Comparisons, unlike `tl.minimum`, let NaN through."""
    if ACT.limit > 0:
        clamped = x > ACT.limit
        x = tl.where(clamped, ACT.limit, x)
    if ACT.function == "silu":
        s = _sigmoid(ACT.alpha * x)
        value, slope = x * s, s * (1 + ACT.alpha * x * (1 - s))
    elif ACT.function == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
        value, slope = x * cdf, cdf + 0.3989422804014327 * x * tl.exp(-0.5 * x * x)
    elif ACT.function == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        s = _sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
        value, slope = x * s, s + x * s * (1 - s) * (1.5957691216057308 + 0.21406444881780076 * x * x)
    elif ACT.function == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)
    elif ACT.function == "relu2":
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    else:
        value, slope = x, 1.0
    if ACT.limit > 0:
        slope = tl.where(clamped, 0.0, slope)
    return value, slope


@triton.jit
def up_term(x, ACT: tl.constexpr):
    """`clamp(x, -limit, limit) + up_offset` and its derivative."""
    slope = 1.0
    if ACT.limit > 0:
        slope = tl.where(tl.abs(x) > ACT.limit, 0.0, 1.0)
        x = tl.where(x > ACT.limit, ACT.limit, tl.where(x < -ACT.limit, -ACT.limit, x))
    if ACT.up_offset != 0:
        x += ACT.up_offset
    return x, slope


@triton.jit
def activate(block, ACT: tl.constexpr, DTYPE: tl.constexpr):
    """The activation of a tile from `tile_columns`; half as wide when gated.

    Every kernel rounds the tile first, as it is stored for backward, so all of them give a token the same bits.
    """
    if ACT.gated:
        gate, up = gate_and_up(block, ACT)  # first, or Blackwell would split the tile through shared memory
        block = gate_term(gate.to(DTYPE).to(tl.float32), ACT)[0] * up_term(up.to(DTYPE).to(tl.float32), ACT)[0]
    elif ACT.function != "identity":
        block = gate_term(block.to(DTYPE).to(tl.float32), ACT)[0]
    return block.to(DTYPE)
