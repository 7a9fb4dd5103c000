"""Causal attention over a paged cache, by the online softmax.

A tile's rows are some tokens of one request, each with all the query heads that share a key head, so that a key is read
once for all of them. No grid depends on a length, so one CUDA graph serves every batch of its size.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, dot, next_power_of_2, strided
from anymoe.kernels.device import current_target, dot_precision
from anymoe.kernels.launch import launch
from anymoe.operands import MOST_REQUESTS, Pages, Sight
from anymoe.targets import Target

_NONE = tl.constexpr(-1e30)  # the largest score of a row that has seen no key
_LOG2_E = tl.constexpr(1.4426950408889634)
_MOST_SPLITS = 32


@triton.jit
def _block(cache, page, start, length, D: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr, EDGE: tl.constexpr):
    """[KEYS,D] of (pointer to a head, page stride, token stride, column stride)."""
    key, col = tl.arange(0, KEYS)[:, None], tl.arange(0, triton.next_power_of_2(max(D, 16)))[None, :]
    pointers = cache[0] + at(page, cache[1]) + at(start % PAGE, cache[2]) + (at(key, cache[2]) + at(col, cache[3]))
    if EDGE:
        block = tl.load(pointers, (key < length - start) & (col < D), other=0.0)
    elif col.shape[1] > D:
        block = tl.load(pointers, col < D, other=0.0)
    else:
        block = tl.load(pointers)
    return block


@triton.jit
def _scan(
    state, query, keys, values, table, start, end, step, length, lowest, position, scale,
    DK: tl.constexpr, DV: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr, PRECISION: tl.constexpr,
    EDGE: tl.constexpr,
):  # fmt: skip
    """Adds blocks of keys to (largest score, sum of weights, weighted values). Off the `EDGE`, none is hidden."""
    top, total, sums = state
    for first in range(start, end, step):
        page = tl.load(table + first // PAGE)
        block = _block(keys, page, first, length, DK, PAGE, KEYS, EDGE)
        scores = dot(query, block.T, tl.zeros((query.shape[0], KEYS), tl.float32), PRECISION)
        if EDGE:
            key = first + tl.arange(0, KEYS)[None, :]
            scores = tl.where((key >= lowest[:, None]) & (key <= position[:, None]), scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, fade = tl.exp2(scores * scale - higher[:, None]), tl.exp2(top - higher)
        top, total = higher, total * fade + tl.sum(weights, 1)
        block = _block(values, page, first, length, DV, PAGE, KEYS, EDGE)
        sums = dot(weights.to(block.dtype), block, sums * fade[:, None], PRECISION)
    return top, total, sums


@triton.jit
def _lowest(position, window, CHUNKED: tl.constexpr):
    """The first key that a token sees."""
    return tl.maximum(position // window * window if CHUNKED else position - window + 1, 0)


@triton.jit(do_not_specialize=["count"])
def attention_kernel(
    q, keys, values, table, requests, sinks, out, logs, count, window, scale,
    PAIRS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, PAGE: tl.constexpr,
    CHUNKED: tl.constexpr, REQUESTS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program a tile, key head and split. Splits take turns at the blocks of keys; `merge_kernel` joins them.

    With `REQUESTS` 0, each request is one token. Otherwise request r's tiles start at `its first row // TOKENS + r`.
    """
    TOKENS: tl.constexpr = ROWS // GROUP
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's last tokens take longest, so they start first
    tile, pair, split, splits = program // PAIRS, program % PAIRS, tl.program_id(1), tl.num_programs(1)
    if REQUESTS:
        other = tl.arange(0, REQUESTS)
        firsts = tl.load(requests + 4 * other, other < count, other=0) // TOKENS + other
        request = tl.sum(((firsts <= tile) & (other < count)).to(tl.int32)) - 1
    else:
        request = tile
    requests += at(request, 4)
    row, rows, length = tl.load(requests), tl.load(requests + 1), tl.load(requests + 2)
    table += tl.load(requests + 3)
    done = (tile - request - row // TOKENS) * TOKENS if REQUESTS else 0
    if done >= rows:
        return

    token, head = tl.arange(0, ROWS) // GROUP, pair * GROUP + tl.arange(0, ROWS) % GROUP
    tokens, past = tl.minimum(rows - done, TOKENS), length - rows + done
    live, position, row = (token < tokens)[:, None], past + token, row + done + token
    col = tl.arange(0, triton.next_power_of_2(max(DK, 16)))[None, :]
    query = tl.load(q[0] + (at(row, q[1]) + at(head, q[2]))[:, None] + at(col, q[3]), live & (col < DK), other=0.0)
    keys = (keys[0] + at(pair, keys[2]), keys[1], keys[3], keys[4])
    values = (values[0] + at(pair, values[2]), values[1], values[3], values[4])

    col = tl.arange(0, triton.next_power_of_2(max(DV, 16)))[None, :]
    top, total = tl.full((ROWS,), _NONE, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        top = tl.where(split == 0, tl.load(sinks[0] + at(head, sinks[1])).to(tl.float32) * _LOG2_E, top)
        total = tl.where(split == 0, 1.0, total)
    state = top, total, tl.zeros((ROWS, col.shape[1]), tl.float32)
    start, step, lowest, scale = split * KEYS, splits * KEYS, position * 0, scale * _LOG2_E
    if window is not None:
        start, lowest = start + _lowest(past, window, CHUNKED) // KEYS * KEYS, _lowest(position, window, CHUNKED)
    elif REQUESTS:
        edge = start + tl.cdiv(tl.maximum(past // KEYS * KEYS - start, 0), step) * step
        state = _scan(
            state, query, keys, values, table, start, edge, step, length, lowest, position, scale,
            DK, DV, PAGE, KEYS, PRECISION, False,
        )  # fmt: skip
        start = edge
    top, total, sums = _scan(
        state, query, keys, values, table, start, past + tokens, step, length, lowest, position, scale,
        DK, DV, PAGE, KEYS, PRECISION, True,
    )  # fmt: skip

    total, place = tl.where(total == 0, 1.0, total), (at(row, PAIRS * GROUP) + head) * splits + split
    if logs is not None:
        tl.store(logs + place, top + tl.log2(total), token < tokens)
        live &= (top != _NONE)[:, None]
    tl.store(out + place[:, None] * DV + col, sums / total[:, None], live & (col < DV))


@triton.jit
def merge_kernel(parts, logs, out, DV: tl.constexpr, SPLITS: tl.constexpr):
    """Weighs one head's splits by their sums. One that has seen no key has written no part."""
    split, col = at(tl.program_id(0), SPLITS) + tl.arange(0, SPLITS)[:, None], tl.arange(0, triton.next_power_of_2(DV))
    log, part = tl.load(logs + split), tl.load(parts + split * DV + col[None, :], col[None, :] < DV)
    weight = tl.exp2(log - tl.max(log))
    total = tl.sum(tl.where(log == _NONE, 0.0, part) * weight, 0) / tl.sum(weight)
    tl.store(out + at(tl.program_id(0), DV) + col, total, col < DV)


class _Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


# Half of the stages go to finding a block's page, so five keep two blocks of keys on their way.
_SMALL = (_Tile(16, 32, 4, 3), _Tile(16, 16, 4, 2), _Tile(16, 16, 4, 1))
_PROMPTS = (_Tile(128, 64, 8, 5), _Tile(64, 64, 4, 3), _Tile(64, 32, 4, 3), _Tile(32, 32, 4, 2), *_SMALL)
_DECODING = (_Tile(16, 32, 2, 5), *_SMALL)


def _tile(target: Target, decoding: bool, group: int, widths: list[int], itemsize: int) -> _Tile:
    """The first whose sums fit the registers, and whose queries, weights and stages fit the shared memory."""
    for tile in _DECODING if decoding else _PROMPTS:
        tile = tile._replace(rows=max(tile.rows, next_power_of_2(group)))
        elements = tile.rows * (widths[0] + tile.keys) + tile.stages * tile.keys * sum(widths)
        if tile.rows * max(widths) * itemsize <= 4096 * tile.warps and elements * itemsize < target.shared_memory:
            break
    return tile


def attend(q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, pages: Pages, sight: Sight) -> torch.Tensor:
    """`anymoe.ops.attention.attend` on checked arguments."""
    (_, pairs, page, depth), width, target = keys.shape, values.shape[3], current_target()
    T, heads, count = q.shape[0], int(q.shape[1]), pages.requests.shape[0]
    group, widths = heads // pairs, [next_power_of_2(max(size, 16)) for size in (depth, width)]
    tile = _tile(target, pages.decoding, group, widths, q.itemsize)
    busy = count if pages.decoding else T // (tile.rows // group) + 1
    splits, room = 1, (4 if pages.decoding else 1) * target.processors
    while splits < _MOST_SPLITS and 0 < 2 * splits * busy * pairs <= room:
        splits *= 2
    out = parts = q.new_empty(T, heads, width)
    logs = None
    if splits > 1:
        parts, logs = (q.new_empty(T, heads, splits, size, dtype=torch.float32) for size in (width, 1))
    launch(
        attention_kernel, ((count if pages.decoding else busy + count - 1) * pairs, splits),
        *map(strided, (q, keys, values)), pages.table.contiguous(), pages.requests.contiguous(), strided(sight.sinks),
        parts, logs, count, sight.window or None, sight.scale,
        pairs, group, depth, width, page, sight.chunked, 0 if pages.decoding else MOST_REQUESTS, tile.rows,
        min(tile.keys, page), dot_precision(target, q.dtype), num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        launch(merge_kernel, (T * heads,), parts, logs, out, width, splits, num_warps=max(1, splits // 8))
    return out
