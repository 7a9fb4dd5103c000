"""Stores a warpgroup's [64, 256] of a tile, and its activation, a quarter at a time.

The tile waits in registers beside the next one's sums. It fits as `words`: [64, 128] int32 of two columns each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from anymoe.kernels.activation import gate_term, up_term
from anymoe.kernels.gemm.hopper.ring import barrier

_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global  # renamed in Triton 3.8


@gluon.jit
def _pack(even, odd, DTYPE: gl.constexpr):
    """Neither this nor `_unpack` is marked as pure, so that the compiler keeps no floats for later."""
    ASM: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if gl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(ASM, "=r,r,r", [even, odd], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _unpack(words, DTYPE: gl.constexpr):
    BF16: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    FP16: gl.constexpr = "{.reg .f16 even, odd; mov.b32 {even, odd}, $2; cvt.f32.f16 $0, even; cvt.f32.f16 $1, odd;}"
    ASM: gl.constexpr = BF16 if gl.bfloat16 == DTYPE else FP16
    return gl.inline_asm_elementwise(ASM, "=r,=r,r", [words], (gl.float32, gl.float32), is_pure=False, pack=1)


@gluon.jit
def to_words(block, DTYPE: gl.constexpr):
    even, odd = block.reshape(64, block.shape[1] // 2, 2).split()
    return _pack(even, odd, DTYPE)


@gluon.jit
def _to_block(words, DTYPE: gl.constexpr):
    return gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).reshape(64, 64).to(DTYPE, bitcast=True)


@gluon.jit
def _half(words, WHICH: gl.constexpr):
    return words.reshape(64, 2, words.shape[1] // 2).permute(0, 2, 1).split()[WHICH]


@gluon.jit
def quarter_of(words, NTH: gl.constexpr, DTYPE: gl.constexpr):
    return _to_block(_half(_half(words, NTH // 2), NTH % 2), DTYPE)


@gluon.jit
def _activate(gate, up, ACT: gl.constexpr):
    value = gate_term(gate, ACT)[0]
    return value * up_term(up, ACT)[0] if ACT.gated else value


@gluon.jit
def _activate_words(gate, up, ACT: gl.constexpr, DTYPE: gl.constexpr):
    gates = _unpack(gate, DTYPE)
    ups = _unpack(up, DTYPE) if ACT.gated else gates
    return _to_block(_pack(_activate(gates[0], ups[0], ACT), _activate(gates[1], ups[1], ACT), DTYPE), DTYPE)


@gluon.jit
def _put(matrix, corner, col, block, buffers, turn):
    """Through the two buffers in turn. The descriptor drops whatever lies outside the group or the matrix."""
    buffer = buffers.index(turn)
    tma.store_wait(1)
    barrier()
    buffer.store(block)
    fence_async_shared()
    barrier()
    _store(matrix, corner + (col,), buffer.reshape(matrix.block_shape))  # noqa: RUF005
    return turn ^ 1


@gluon.jit
def store_quarter(words, results, corner, col_tile, buffers, turn, NTH: gl.constexpr, ACT: gl.constexpr):
    """`results` are as in `ragged_rows_kernel`. `corner` is their coordinates but for the column."""
    left, right, activated = results
    DTYPE: gl.constexpr = buffers.dtype
    if ACT.paired:
        col = col_tile * 128 + NTH // 2 * 64
        gate, up = _half(_half(words, 0), NTH // 2), _half(_half(words, 1), NTH // 2)
        if NTH % 2 == 1:
            turn = _put(activated, corner, col, _activate_words(gate, up, ACT, DTYPE), buffers, turn)
        elif left is not None:
            turn = _put(left, corner, col, _to_block(gate, DTYPE), buffers, turn)
            turn = _put(right, corner, col, _to_block(up, DTYPE), buffers, turn)
    else:
        quarter, col = _half(_half(words, NTH // 2), NTH % 2), col_tile * 256 + NTH * 64
        if left is not None:
            turn = _put(left, corner, col, _to_block(quarter, DTYPE), buffers, turn)
        if activated is not None:
            turn = _put(activated, corner, col, _activate_words(quarter, quarter, ACT, DTYPE), buffers, turn)
    return turn
