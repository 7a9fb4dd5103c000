"""`anymoe.route`: from router logits to each token's experts and their weights."""

from typing import Any

import torch
from torch import Tensor

from anymoe.ops.arguments import FLOATS, check_integers, check_tensor
from anymoe.ops.backend import backend
from anymoe.ops.custom import custom_op

MOST_EXPERTS = 8192  # one token's scores stay in registers


def route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = False,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    group_score: str = "top2",
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Choose `top_k` distinct experts for each token. Ties go to the lower id, and NaN ranks with -inf.

    Args:
        logits: [T,E].
        top_k: experts per token.
        score: "softmax" or "sigmoid", computed in fp32.
        renormalize: divide each token's weights by their sum plus 1e-20, before `scale`.
        bias: [E], added to the scores for the choice alone. It gets no gradient.
        groups: the number of equal, consecutive groups that the experts form.
        top_groups: choose only within each token's best so many groups; None for all.
        group_score: rank a group by the sum of its two best experts ("top2") or by its best ("max").
        scale: multiplies the weights.

    Returns:
        int64 ids and fp32 weights, both [T, top_k], best first.
    """
    check_tensor("logits", logits, ("T", "E"), FLOATS)
    check_integers(top_k=top_k, groups=groups, top_groups=1 if top_groups is None else top_groups)
    experts = logits.shape[1]
    if bias is not None:
        check_tensor("bias", bias, (experts,), FLOATS, logits)
        bias = bias.detach()
    if not 1 <= experts <= MOST_EXPERTS:
        raise ValueError(f"logits has {experts} experts, but must have from 1 to {MOST_EXPERTS}")
    if score not in ("softmax", "sigmoid"):
        raise ValueError(f"score is {score!r}, but must be 'softmax' or 'sigmoid'")
    if scale is None or isinstance(scale, str):
        raise TypeError(f"scale is {scale!r}, but must be a number")
    if group_score not in ("top2", "max"):
        raise ValueError(f"group_score is {group_score!r}, but must be 'top2' or 'max'")
    if groups < 1 or experts % groups:
        raise ValueError(f"groups is {groups}, but must divide the {experts} experts")
    if top_groups is None or top_groups == groups:
        groups = top_groups = 1
    if not 1 <= top_groups <= groups:
        raise ValueError(f"top_groups is {top_groups}, but must be from 1 to groups, which is {groups}")
    if groups > 1 and groups == experts and group_score == "top2":
        raise ValueError("group_score is 'top2', but must be 'max' for groups of one expert")
    eligible = experts // groups * top_groups
    if not 1 <= top_k <= eligible:
        raise ValueError(f"top_k is {top_k}, but must be from 1 to the {eligible} experts that a token may choose")
    sigmoid, top2 = score == "sigmoid", group_score == "top2"
    weights, ids = _route(logits, bias, top_k, sigmoid, renormalize, groups, top_groups, top2, scale)
    return ids, weights


@custom_op("route")
def _route(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    sigmoid: bool,
    renormalize: bool,
    groups: int,
    top_groups: int,
    top2: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    with backend(logits) as run:
        ids, weights = run.route(logits, bias, top_k, sigmoid, renormalize, groups, top_groups, top2, scale)
    return weights, ids  # `opcheck` needs a floating-point result first


@_route.register_fake
def _(logits: Tensor, bias: Tensor | None, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], top_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int64)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, _, _, ctx.sigmoid, ctx.renormalize, *_, ctx.scale = inputs
    ctx.save_for_backward(logits, output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    logits, ids = ctx.saved_tensors
    scores = logits.float().sigmoid() if ctx.sigmoid else logits.float().softmax(1)
    chosen, grad = scores.gather(1, ids), grad * ctx.scale
    if ctx.renormalize:
        total = chosen.sum(1, keepdim=True) + 1e-20
        grad = (grad - (grad * chosen).sum(1, keepdim=True) / total) / total
    grad = torch.zeros_like(scores).scatter(1, ids, grad * chosen)  # the ids are distinct, so nothing adds up
    grad = grad * (1 - scores) if ctx.sigmoid else grad - scores * grad.sum(1, keepdim=True)
    return grad.to(logits.dtype), *[None] * 8


_route.register_autograd(_backward, setup_context=_save)
