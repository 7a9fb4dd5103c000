"""The warps that fill the ring. An operand is a descriptor, or (pointer, stride) if its rows are gathered."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from anymoe.kernels.addressing import at
from anymoe.kernels.gemm.hopper.ring import FAR, LEAST_STEPS, advance, claim
from anymoe.kernels.gemm.hopper.tiles import announce, next_tile, place, read_group

WIDE = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # 16 bytes a thread, 128 a row
load_async = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # both renamed in Triton 3.8
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def _slots(order, start, count, row):
    """The slots of 64 rows of a group, and -1 past its end."""
    lane = gl.arange(0, 64, gl.SliceLayout(1, WIDE))
    return gl.load(order + start.to(gl.int64) + row + lane, lane < count - row, other=-1)


@gluon.jit
def _gather(x, slots, col, width, block, FORM: gl.constexpr):
    cols = gl.arange(0, block.shape[1], gl.SliceLayout(0, WIDE))
    pointers = x[0] + col + cols[None, :] + at(slots.to(gl.uint32) // FORM.top_k, x[1])[:, None]
    copy_async(block, pointers, (slots >= 0)[:, None] & (cols < width - col)[None, :], cache_modifier=".cg")


@gluon.jit
def _load_rows(matrix, start, count, row, col, full, block):
    load_async(matrix, [FAR, start + count, FAR - count + row, col], full, block.reshape(matrix.block_shape))


@gluon.jit
def _load_weights(b, group, k, col_tile, full, block, FORM: gl.constexpr):
    if len(b.block_shape) == 4:  # paired: half of the tile from the gate's columns, half from the up's
        load_async(b, [group, 0, col_tile * 128, k], full, block.reshape(b.block_shape))
    elif FORM.k_contiguous:
        load_async(b, [group, col_tile * 256, k], full, block.reshape(b.block_shape))
    else:
        load_async(b, [group, k, col_tile * 256], full, block.reshape(b.block_shape))


@gluon.jit
def _await_gathers(full, FORM: gl.constexpr):
    """Each thread arrives once its copies have."""
    if FORM.gathers != "":
        async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def load(a, b, low, factor, order, turns, sizes, ring, FORM: gl.constexpr):
    """Whatever lies outside a group or a matrix arrives as zeros."""
    _, groups, M, N, K = sizes
    a_blocks, b_blocks = ring[0], ring[1]
    stage, phase = 0, 1  # a new barrier counts as past phase 1, so the first round is free
    notice, tile, before = 0, gl.program_id(0), 0
    for group in range(groups):
        start, count, rows, tiles = read_group(sizes, group, FORM)
        steps = gl.maximum(gl.cdiv(count if FORM.reduces else K, 64) + FORM.further, LEAST_STEPS)
        while tile - before < tiles:
            row, col_tile = place(tile - before, rows, N)
            if FORM.gathers != "" and FORM.reduces:
                upcoming = _slots(order, start, count, 0)
            elif FORM.gathers != "":
                halves = _slots(order, start, count, row), _slots(order, start, count, row + 64)
            notice = announce(ring, notice, (steps, rows - row, col_tile, group, start + count))

            for k in range(0, (steps - FORM.further) * 64, 64):
                if FORM.gathers != "" and FORM.reduces:
                    slots, upcoming = upcoming, _slots(order, start, count, k + 64)
                full = claim(ring, stage, phase)
                mbarrier.expect(full, 2 * 64 * (128 * (FORM.gathers != "a") + 256 * (FORM.gathers != "b")))

                if FORM.gathers == "b":
                    _gather(b, slots, col_tile * 256, N, b_blocks.index(stage), FORM)
                elif FORM.reduces:
                    _load_rows(b, start, count, k, col_tile * 256, full, b_blocks.index(stage))
                else:
                    _load_weights(b, group, k, col_tile, full, b_blocks.index(stage), FORM)
                for half in gl.static_range(2):
                    block, own = a_blocks.index(2 * stage + half), row + 64 * half
                    if FORM.gathers == "a" and FORM.reduces:
                        _gather(a, slots, own, M, block, FORM)
                    elif FORM.gathers == "a":
                        _gather(a, halves[half], k, K, block, FORM)
                    elif FORM.reduces:
                        _load_rows(a, start, count, k, own, full, block)
                    else:
                        _load_rows(a, start, count, own, k, full, block)
                _await_gathers(full, FORM)
                stage, phase = advance(ring, stage, phase)

            for r in range(0, FORM.further * 64, 64):
                if low is not None:
                    full = claim(ring, stage, phase)
                    mbarrier.expect(full, 2 * 64 * (128 + 256))
                    _load_weights(factor, group, r, col_tile, full, b_blocks.index(stage), FORM)
                    for half in gl.static_range(2):
                        _load_rows(low, start, count, row + 64 * half, r, full, a_blocks.index(2 * stage + half))
                    _await_gathers(full, FORM)
                    stage, phase = advance(ring, stage, phase)
            tile = next_tile(tile, turns, FORM)
        before += tiles

    announce(ring, notice, (0,))
    full = claim(ring, stage, phase)
    mbarrier.arrive(full)
    _await_gathers(full, FORM)
