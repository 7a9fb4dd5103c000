"""The experts' forward pass for one token: two launches of matrix-vector products, without the tensor cores.

Small experts are read so soon that the time goes into waiting for memory. So there are thousands of programs, and each
asks for all that it needs at once and makes one number.
"""

import torch
import triton
import triton.language as tl

from anymoe.activation import Epilogue
from anymoe.formats.projection import Projection
from anymoe.kernels.activation import gate_term, up_term
from anymoe.kernels.addressing import at, next_power_of_2, strided
from anymoe.kernels.decode.few_tokens import slots_term
from anymoe.kernels.launch import launch
from anymoe.kernels.low_rank.term import term_of

_BLOCK, _DOWN_WARPS = 2048, 2


@triton.jit
def _terms(term, expert, choice, col, valid, RANK: tl.constexpr):
    """The adapter's share of some results. Each argument is one number, or a column with one for each result."""
    low, factor = term
    rank = tl.arange(0, triton.next_power_of_2(RANK))[None, :]
    inside = valid & (rank < RANK)
    rows = tl.load(low + at(choice, (RANK + 15) // 16 * 16) + rank, inside, other=0.0)
    weights = tl.load(factor[0] + at(expert, factor[1]) + at(rank, factor[2]) + at(col, factor[3]), inside, other=0.0)
    return weights.to(rows.dtype).to(tl.float32) * rows.to(tl.float32)


@triton.jit(do_not_specialize=["experts"])
def one_token_up_kernel(
    x, ids, w, term, bias, activated, experts,
    K: tl.constexpr, DEPTH: tl.constexpr, RANK: tl.constexpr, ACT: tl.constexpr,
):  # fmt: skip
    """`activated[j, i]` for choice j, from the gate's row and the up's row of its expert in w [E,N,K]."""
    col, choice, width = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(0)
    expert = tl.load(ids + choice).to(tl.int64)
    if (expert < 0) | (expert >= experts):
        return
    half = tl.arange(0, 2 if ACT.gated else 1)
    rows = 2 * col + half if ACT.interleaved else col + at(half, width)

    if term is not None:  # asked for first, so that it arrives with the weights
        further = _terms(term, expert, choice, rows[:, None], True, RANK)
    total = tl.zeros((half.shape[0], DEPTH), tl.float32)
    for k in tl.static_range(0, K, DEPTH):
        depth = k + tl.arange(0, DEPTH)[None, :]
        pointers = w[0] + at(expert, w[1]) + at(rows, w[2])[:, None] + depth
        weights = tl.load(pointers, depth < K, other=0.0, eviction_policy="evict_first").to(tl.float32)
        total += weights * tl.load(x[0] + at(depth, x[2]), depth < K, other=0.0).to(tl.float32)
    pre = tl.sum(total, 1)
    if term is not None:
        pre += tl.sum(further, 1)
    if bias is not None:
        pre += tl.load(bias[0] + at(expert, bias[1]) + at(rows, bias[2])).to(tl.float32)

    pre = pre.to(activated.dtype.element_ty).to(tl.float32)
    if ACT.gated:
        gate, up = pre.reshape(1, 2).split()
        value = gate_term(gate, ACT)[0] * up_term(up, ACT)[0]
    else:
        value = gate_term(pre, ACT)[0]
    tl.store(activated + at(choice, width) + col + tl.arange(0, 1), value)


@triton.jit(do_not_specialize=["experts"])
def one_token_down_kernel(
    activated, ids, weights, w, term, bias, y, experts,
    K: tl.constexpr, DEPTH: tl.constexpr, RANK: tl.constexpr, TOP_K: tl.constexpr, CHOICES: tl.constexpr,
):  # fmt: skip
    """`y[h]`: row h of all the chosen experts in w [E,H,K], each times its activation and its weight."""
    col, choice = tl.program_id(0), tl.arange(0, CHOICES)
    expert = tl.load(ids + choice, choice < TOP_K, other=0).to(tl.int64)
    weight = tl.load(weights + choice, choice < TOP_K, other=0.0).to(tl.float32)
    valid = (choice < TOP_K) & (expert >= 0) & (expert < experts)

    if term is not None:
        further = _terms(term, expert[:, None], choice[:, None], col, valid[:, None], RANK)
    total = tl.zeros((CHOICES, DEPTH), tl.float32)
    for k in tl.static_range(0, K, DEPTH):
        depth = k + tl.arange(0, DEPTH)[None, :]
        inside = valid[:, None] & (depth < K)
        pointers = w[0] + at(expert, w[1])[:, None] + at(col, w[2]) + depth
        rows = tl.load(pointers, inside, other=0.0, eviction_policy="evict_first").to(tl.float32)
        total += rows * tl.load(activated + choice[:, None] * K + depth, inside, other=0.0).to(tl.float32)
    sums = tl.sum(total, 1)
    if term is not None:
        sums += tl.sum(further, 1)
    if bias is not None:
        sums += tl.load(bias[0] + at(expert, bias[1]) + at(col, bias[2]), valid, other=0.0).to(tl.float32)
    tl.store(y + col, tl.sum(tl.where(valid, sums * weight, 0.0)))


def one_token(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, gate_up: Projection, down: Projection, epilogue: Epilogue
) -> torch.Tensor:
    """The whole of `anymoe.experts`, forward only."""
    top_k, (E, H, width), ids = ids.shape[1], down.weight.shape, ids.contiguous()
    activated = x.new_empty(top_k, width)
    depth, (term, rank) = min(_BLOCK, next_power_of_2(H)), term_of(slots_term(x, ids, gate_up))
    launch(
        one_token_up_kernel, (width, top_k),
        strided(x), ids, strided(gate_up.weight), term, strided(gate_up.bias), activated, E, H, depth, rank, epilogue,
    )  # fmt: skip
    y, choices = x.new_empty(1, H), next_power_of_2(top_k)
    depth, (term, rank) = (
        min(max(1, _BLOCK // choices), next_power_of_2(width)),
        term_of(slots_term(activated, ids, down)),
    )
    launch(
        one_token_down_kernel, (H,),
        activated, ids, weights.contiguous(), strided(down.weight), term, strided(down.bias), y, E, width, depth, rank,
        top_k, choices, num_warps=_DOWN_WARPS,
    )  # fmt: skip
    return y
