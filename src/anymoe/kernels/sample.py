"""Chooses a token from each row of logits, with that row's own settings, in one launch and with no sort.

Top-k and top-p are both a least weight, which bisection finds among the few tokens that a cheap bound leaves. The draw
is a race: each token's weight over its own exponential noise. So rounding in the logits seldom changes the winner.
"""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, next_power_of_2, strided
from anymoe.kernels.launch import launch
from anymoe.operands import SPLITMIX, Steering

_STEP, _FIRST, _SECOND = map(tl.constexpr, SPLITMIX)
_LOGITS, _KEPT = 4096, 2048


@triton.jit
def _scores(logits, token, size, settings, steering):
    """The logits after bias, penalties and grammar."""
    score = tl.load(logits[0] + at(token, logits[1]), token < size, other=float("-inf")).to(tl.float32)
    slot = tl.load(settings + 7).to(tl.int32)
    if slot >= 0:
        place, repetition = at(slot, size) + token, tl.load(settings + 4)
        score += tl.load(steering[0] + place, token < size, other=0.0)
        seen = tl.load(steering[1] + place, token < size, other=0)
        score = tl.where(seen > 0, tl.where(score < 0, score * repetition, score / repetition), score)
        score -= tl.load(settings + 5) * (seen // 2) + tl.where(seen > 1, tl.load(settings + 6), 0.0)
        allowed = tl.load(steering[2] + place, token < size, other=0)
        score = tl.where(allowed != 0, tl.where(score < -1e9, -1e9, score), float("-inf"))
    return score


@triton.jit
def _total(weights, count, least, MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The number, or the sum, of the weights that are at least this."""
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        place = start + tl.arange(0, BLOCK)
        weight = tl.load(weights + place, place < count, other=-1.0)
        total += tl.where(weight >= least, weight if MASS else 1.0, 0.0)
    return tl.sum(total)


@triton.jit
def _bisect(weights, count, wanted, MASS: tl.constexpr, BLOCK: tl.constexpr):
    """The largest weight at which `_total` reaches `wanted`. Positive floats are in the order of their bits."""
    bits = tl.zeros((), tl.int32)
    for place in range(30):
        more = bits | (1 << 29 >> place)
        bits = tl.where(_total(weights, count, more.to(tl.float32, bitcast=True), MASS, BLOCK) >= wanted, more, bits)
    return tl.minimum(bits.to(tl.float32, bitcast=True), 1.0)


@triton.jit
def _below_best(weight, k):
    """A number just under the k-th largest of these, or 0."""
    bits = tl.zeros((), tl.int32)
    for place in range(10):
        more = bits | (1 << 29 >> place)
        bits = tl.where(tl.sum((weight > more.to(tl.float32, bitcast=True)).to(tl.int32)) >= k, more, bits)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _noise(index):
    """Exponential, from the number at this index of SplitMix64's sequence."""
    bits = index.to(tl.uint64) * _STEP
    bits = (bits ^ (bits >> 30)) * _FIRST
    bits = (bits ^ (bits >> 27)) * _SECOND
    uniform = tl.minimum(((bits >> 33).to(tl.int32).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return tl.where(uniform < 2.0**-10, uniform * (1 + uniform / 2), -tl.log(1 - uniform))


@triton.jit
def _first_best(values, tokens):
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, tokens, 2**31 - 1))


@triton.jit
def sample_kernel(
    logits, settings, seeds, steering, weights, tokens, out, size, BLOCK: tl.constexpr, KEPT: tl.constexpr
):  # fmt: skip
    """One program a row. `weights` and `tokens` are room for the candidates."""
    row, lane = tl.program_id(0), tl.arange(0, BLOCK)
    logits, settings = (logits[0] + at(row, logits[1]), logits[2]), settings + at(row, 8)
    tops, found = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, size, BLOCK):
        score = _scores(logits, start + lane, size, settings, steering)
        score = tl.where(score == score, score, float("inf"))
        tops, found = tl.maximum(tops, score), tl.where(score > tops, start + lane, found)
    top, chosen = _first_best(tops, found)

    temperature, k, p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    if tl.abs(top) == float("inf"):
        chosen = -1
    elif temperature > 0:
        least = tl.load(settings + 3)
        bound = tl.maximum((1 - p) / size, least)  # all the tokens under the first weigh too little to be needed
        if k > 0:
            bound = _below_best(tl.exp((tops - top) / temperature), k)
        weights, tokens = weights + at(row, size), tokens + at(row, size)
        count, mass = 0, 0.0
        for start in range(0, size, BLOCK):
            weight = tl.exp(tl.minimum(_scores(logits, start + lane, size, settings, steering) - top, 0) / temperature)
            kept = (weight >= bound) & (weight > 0)
            place = count + tl.cumsum(kept.to(tl.int32), 0) - 1
            tl.store(weights + place, weight, kept)
            tl.store(tokens + place, start + lane, kept)
            count, mass = count + tl.sum(kept.to(tl.int32)), mass + tl.sum(weight)
        tl.debug_barrier()  # a thread reads candidates that others wrote
        if k > 0:
            kth = _bisect(weights, count, k, False, KEPT)
            least, mass = tl.maximum(least, kth), _total(weights, count, kth, True, KEPT)
        if p < 1:
            least = tl.maximum(least, _bisect(weights, count, p * mass, True, KEPT))

        leads, leaders = tl.zeros((KEPT,), tl.float32), tl.full((KEPT,), chosen, tl.int32)
        for start in range(0, count, KEPT):
            index = start + tl.arange(0, KEPT)
            share, token = tl.load(weights + index, index < count, other=0.0), tl.load(tokens + index, index < count)
            speed = tl.where(share >= least, share, 0.0) / _noise(tl.load(seeds + row) + token)
            leads, leaders = tl.maximum(leads, speed), tl.where(speed > leads, token, leaders)
        chosen = _first_best(leads, leaders)[1]
    tl.store(out + row, chosen)


def sample(logits: torch.Tensor, settings: torch.Tensor, seeds: torch.Tensor, steering: Steering) -> torch.Tensor:
    """`anymoe.ops.sample.sample` on checked arguments."""
    rows, size = logits.shape
    weights, tokens = (logits.new_empty(rows, size, dtype=dtype) for dtype in (torch.float32, torch.int32))
    out, block = tokens.new_empty(rows), min(_LOGITS, next_power_of_2(size))
    tables = steering.bias.contiguous(), steering.seen.contiguous(), steering.allowed.contiguous()
    launch(
        sample_kernel, (rows,),
        strided(logits), settings.contiguous(), seeds.contiguous(), tables, weights, tokens, out, size,
        block, min(_KEPT, block), num_warps=max(1, block // 256), num_stages=1,
    )  # fmt: skip
    return out
