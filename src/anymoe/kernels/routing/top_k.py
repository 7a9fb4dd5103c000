"""Scores, group-limited choice, top-k and renormalising in one pass over the logits."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, cdiv, next_power_of_2, span, strided
from anymoe.kernels.launch import launch


@triton.jit
def _best(key, free):
    """A mask of the free lane with the largest key, along the last axis. Ties go to the lower lane.

    NaN ranks with -inf, and `free` rather than a key marks what is taken, so any keys give distinct lanes.
    """
    AXIS: tl.constexpr = len(key.shape) - 1
    lane = tl.arange(0, key.shape[AXIS])
    key = tl.where(free & (key == key), key, float("-inf"))
    top = free & (key == tl.max(key, AXIS, keep_dims=True))
    return lane == tl.min(tl.where(top, lane, key.shape[AXIS]), AXIS, keep_dims=True)


@triton.jit
def _in_best_groups(key, free, groups, top_groups, GROUPS: tl.constexpr, TOP2: tl.constexpr):
    """Narrows `free` [tokens, lanes] to each token's best groups."""
    SIZE: tl.constexpr = key.shape[1] // GROUPS
    members, left = key.reshape(key.shape[0], GROUPS, SIZE), free.reshape(key.shape[0], GROUPS, SIZE)
    merit = tl.zeros((key.shape[0], GROUPS), tl.float32)
    for _ in tl.static_range(2 if TOP2 else 1):
        picked = _best(members, left)
        merit += tl.sum(tl.where(picked, members, 0.0), 2)
        left &= ~picked
    passed_over = (tl.arange(0, GROUPS) < groups)[None, :].broadcast_to(merit.shape)
    for _ in range(top_groups):
        passed_over &= ~_best(merit, passed_over)
    return free & ~passed_over[:, :, None].broadcast_to(members.shape).reshape(key.shape)


@triton.jit
def load_scores(logits, token, live, expert, real, SIGMOID: tl.constexpr):
    """The logits and the scores, in fp32."""
    x = tl.load(logits[0] + at(token, logits[1]) + at(expert, logits[2]), live & real, other=0.0)
    x = tl.where(real, x.to(tl.float32), float("-inf"))
    if SIGMOID:
        score = tl.sigmoid(x)
    else:
        score = tl.exp(x - tl.max(x, 1, keep_dims=True))
        score /= tl.sum(score, 1, keep_dims=True)
    return x, score


@triton.jit(do_not_specialize=["tokens", "top_k", "groups", "top_groups"])
def route_kernel(
    logits, bias, ids, weights, tokens, top_k, groups, top_groups, size, scale,
    SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr, TOP2: tl.constexpr,
    TOKENS: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, CHOICES: tl.constexpr,
):  # fmt: skip
    """logits [T, groups * size] -> ids and weights [T, top_k]. Groups and their members are padded to powers of two."""
    token, lane = span(tl.program_id(0), TOKENS)[:, None], tl.arange(0, GROUPS * SIZE)[None, :]
    expert = lane // SIZE * size + lane % SIZE
    real = (lane // SIZE < groups) & (lane % SIZE < size)
    x, score = load_scores(logits, token, token < tokens, expert, real, SIGMOID)

    key = score if GROUPS > 1 else x  # the logits still tell apart scores that have rounded to 0 or 1
    if bias is not None:
        key = score + tl.load(bias[0] + at(expert, bias[1]), real, other=0.0).to(tl.float32)
    free = real.broadcast_to(key.shape)
    if GROUPS > 1:
        free = _in_best_groups(key, free, groups, top_groups, GROUPS, TOP2)

    choice = tl.arange(0, CHOICES)[None, :]
    chosen, weight = tl.zeros((TOKENS, CHOICES), tl.int32), tl.zeros((TOKENS, CHOICES), tl.float32)
    for place in range(top_k):
        picked = _best(key, free)
        chosen = tl.where(choice == place, tl.sum(tl.where(picked, expert, 0), 1, keep_dims=True), chosen)
        weight = tl.where(choice == place, tl.sum(tl.where(picked, score, 0.0), 1, keep_dims=True), weight)
        free &= ~picked
    if RENORMALIZE:
        weight /= tl.sum(weight, 1, keep_dims=True) + 1e-20
    inside = (token < tokens) & (choice < top_k)
    tl.store(ids + token * top_k + choice, chosen, inside)
    tl.store(weights + token * top_k + choice, weight * scale, inside)


def token_tile(lanes: int) -> tuple[int, int]:
    """The tokens and the warps of a program."""
    return max(1, min(32, 512 // lanes)), 4 if lanes <= 2048 else 16


def route(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    top_k: int,
    sigmoid: bool,
    renormalize: bool,
    groups: int,
    top_groups: int,
    top2: bool,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`anymoe.route` on checked arguments."""
    T, size = logits.shape[0], logits.shape[1] // groups
    ids, weights = logits.new_empty(T, top_k, dtype=torch.int64), logits.new_empty(T, top_k, dtype=torch.float32)
    padded_groups, padded_size, choices = map(next_power_of_2, (groups, size, top_k))
    block, warps = token_tile(padded_groups * padded_size)
    launch(
        route_kernel, (cdiv(T, block),),
        strided(logits), strided(bias), ids, weights, T, top_k, groups, top_groups, size, scale,
        sigmoid, renormalize, top2, block, padded_groups, padded_size, choices, num_warps=warps,
    )  # fmt: skip
    return ids, weights
