"""The gradient of the router's logits."""

import torch
import triton
import triton.language as tl

from anymoe.kernels.addressing import at, cdiv, next_power_of_2, span, strided
from anymoe.kernels.launch import launch
from anymoe.kernels.routing.top_k import load_scores, token_tile


@triton.jit(do_not_specialize=["tokens", "top_k"])
def route_backward_kernel(
    grad, logits, ids, grad_logits, tokens, top_k, experts, scale,
    SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr, TOKENS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """From the gradient of the weights [T, top_k]. The scores are computed again."""
    token, expert = span(tl.program_id(0), TOKENS)[:, None], tl.arange(0, LANES)[None, :]
    live = token < tokens
    score = load_scores(logits, token, live, expert, expert < experts, SIGMOID)[1]
    by_score, chosen = tl.zeros((TOKENS, LANES), tl.float32), tl.zeros((TOKENS, LANES), tl.int1)
    for place in range(top_k):
        picked = expert == tl.load(ids + token * top_k + place, live, other=0)
        by_weight = tl.load(grad[0] + at(token, grad[1]) + at(place, grad[2]), live, other=0.0)
        by_score, chosen = tl.where(picked, by_weight * scale, by_score), chosen | picked
    if RENORMALIZE:
        total = tl.sum(tl.where(chosen, score, 0.0), 1, keep_dims=True) + 1e-20
        by_score = (by_score - tl.sum(tl.where(chosen, by_score * score, 0.0), 1, keep_dims=True) / total) / total
    by_log = tl.where(chosen, by_score * score, 0.0)
    result = by_log * (1 - score) if SIGMOID else by_log - score * tl.sum(by_log, 1, keep_dims=True)
    tl.store(grad_logits + token * experts + expert, result, live & (expert < experts))


def route_backward(
    grad: torch.Tensor, logits: torch.Tensor, ids: torch.Tensor, sigmoid: bool, renormalize: bool, scale: float
) -> torch.Tensor:
    (T, E), top_k = logits.shape, ids.shape[1]
    grad_logits, (block, warps) = logits.new_empty(T, E), token_tile(next_power_of_2(E))
    launch(
        route_backward_kernel, (cdiv(T, block),), strided(grad), strided(logits), ids.contiguous(), grad_logits,
        T, top_k, E, scale, sigmoid, renormalize, block, next_power_of_2(E), num_warps=warps,
    )  # fmt: skip
    return grad_logits
