"""Normalises and rotates a batch's queries and keys, and puts its keys and values in the cache."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, cdiv, strided
from anymoe.kernels.launch import launch
from anymoe.operands import Rotation

_HEADS = 8


@triton.jit
def _load(source, token, head, live, START: tl.constexpr, END: tl.constexpr):
    """Columns START to END of some heads of [T,heads,D], and those columns' numbers."""
    col = START + tl.arange(0, triton.next_power_of_2(END - START))[None, :]
    pointers = source[0] + at(token, source[1]) + at(head, source[2]) + at(col, source[3])
    return tl.load(pointers, live & (col < END), other=0.0).to(tl.float32), col


@triton.jit
def _gain(gain, col, END: tl.constexpr):
    return tl.load(gain[0] + at(col, gain[1]), col < END, other=0.0).to(tl.float32)


@triton.jit
def _move(source, target, step, token, head, live, gain, eps, cos, sin, D: tl.constexpr, HALF: tl.constexpr):
    """A head is two halves that turn into each other, and a rest. `target` is a column of pointers."""
    squares = tl.zeros(head.shape, tl.float32)
    if HALF > 0:
        left, col = _load(source, token, head, live, 0, HALF)
        right, _ = _load(source, token, head, live, HALF, 2 * HALF)
        cosine = tl.load(cos[0] + at(token, cos[1]) + at(col, cos[2]), col < HALF, other=0.0).to(tl.float32)
        sine = tl.load(sin[0] + at(token, sin[1]) + at(col, sin[2]), col < HALF, other=0.0).to(tl.float32)
        if gain is not None:
            squares += tl.sum(left * left + right * right, 1, keep_dims=True)
            left, right = left * _gain(gain, col, HALF), right * _gain(gain, HALF + col, 2 * HALF)
    if D > 2 * HALF:
        rest, later = _load(source, token, head, live, 2 * HALF, D)
        if gain is not None:
            squares += tl.sum(rest * rest, 1, keep_dims=True)
            rest *= _gain(gain, later, D)
    scale = 1.0 if gain is None else tl.rsqrt(squares / D + eps)
    if HALF > 0:
        tl.store(target + at(col, step), (left * cosine - right * sine) * scale, live & (col < HALF))
        tl.store(target + at(HALF + col, step), (right * cosine + left * sine) * scale, live & (col < HALF))
    if D > 2 * HALF:
        tl.store(target + at(later, step), rest * scale, live & (later < D))


@triton.jit
def store_kernel(
    q, k, v, slots, keys, values, out, q_gain, k_gain, eps, cos, sin,
    QUERIES: tl.constexpr, PAIRS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, HALF: tl.constexpr,
    PAGE: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    """One program a token and block of heads: first the queries', then the keys', then the values'."""
    token, block = tl.program_id(0), tl.program_id(1) - (QUERIES + HEADS - 1) // HEADS
    BLOCKS: tl.constexpr = (PAIRS + HEADS - 1) // HEADS
    if block < 0:
        head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
        _move(
            q,
            out + at(token, QUERIES * DK) + head * DK,
            1,
            token,
            head,
            head < QUERIES,
            q_gain,
            eps,
            cos,
            sin,
            DK,
            HALF,
        )
    else:
        slot, pair = tl.load(slots + token), block % BLOCKS * HEADS + tl.arange(0, HEADS)[:, None]
        page, place, live = slot // PAGE, slot % PAGE, (pair < PAIRS) & (slot >= 0)
        if block < BLOCKS:
            key = keys[0] + at(page, keys[1]) + at(pair, keys[2]) + at(place, keys[3])
            _move(k, key, keys[4], token, pair, live, k_gain, eps, cos, sin, DK, HALF)
        else:
            value = values[0] + at(page, values[1]) + at(pair, values[2]) + at(place, values[3])
            _move(v, value, values[4], token, pair, live, None, eps, None, None, DV, 0)


def store_keys(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    slots: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    rotation: Rotation,
) -> torch.Tensor:
    """`anymoe.ops.attention.store_keys` on checked arguments."""
    (_, pairs, page, depth), queries = keys.shape, int(q.shape[1])
    half = 0 if rotation.cos is None else int(rotation.cos.shape[1])
    out = q.new_empty(q.shape)
    launch(
        store_kernel, (q.shape[0], cdiv(queries, _HEADS) + 2 * cdiv(pairs, _HEADS)),
        *map(strided, (q, k, v)), slots.contiguous(), strided(keys), strided(values), out,
        strided(rotation.q_gain), strided(rotation.k_gain), rotation.eps, strided(rotation.cos), strided(rotation.sin),
        queries, pairs, depth, values.shape[3], half, page, _HEADS, num_warps=2,
    )  # fmt: skip
    return out
