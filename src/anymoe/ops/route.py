"""`anymoe.route`: from router logits to each token's experts and their weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anymoe.operands import Batch, Factor
from anymoe.ops.arguments import FLOATS, check_integers, check_tensor
from anymoe.ops.backend import Backend
from anymoe.ops.custom import custom_op

MOST_EXPERTS = 8192  # one token's scores stay in registers


class _Options(NamedTuple):
    top_k: int
    score: str
    renormalize: bool
    groups: int
    top_groups: int | None
    group_score: str
    scale: Factor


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
    if scale is None or isinstance(scale, str):
        raise TypeError(f"scale is {scale!r}, but must be a number")
    bias = bias.detach() if isinstance(bias, Tensor) and bias.requires_grad else bias
    weights, ids = _route(logits, bias, top_k, score, bool(renormalize), groups, top_groups, group_score, float(scale))
    return ids, weights


def _check(logits: Tensor, bias: Tensor | None, options: _Options) -> None:
    top_k, score, _, groups, top_groups, group_score, _ = options
    check_tensor("logits", logits, ("T", "E"), FLOATS)
    check_integers(top_k=top_k, groups=groups, top_groups=1 if top_groups is None else top_groups)
    experts = logits.shape[1]
    if bias is not None:
        check_tensor("bias", bias, (experts,), FLOATS, logits)
    if not 1 <= experts <= MOST_EXPERTS:
        raise ValueError(f"logits has {experts} experts, but must have from 1 to {MOST_EXPERTS}")
    if score not in ("softmax", "sigmoid"):
        raise ValueError(f"score is {score!r}, but must be 'softmax' or 'sigmoid'")
    if group_score not in ("top2", "max"):
        raise ValueError(f"group_score is {group_score!r}, but must be 'top2' or 'max'")
    if groups < 1 or experts % groups:
        raise ValueError(f"groups is {groups}, but must divide the {experts} experts")
    groups, top_groups = _groups(options)
    if not 1 <= top_groups <= groups:
        raise ValueError(f"top_groups is {top_groups}, but must be from 1 to groups, which is {groups}")
    if groups > 1 and groups == experts and group_score == "top2":
        raise ValueError("group_score is 'top2', but must be 'max' for groups of one expert")
    eligible = experts // groups * top_groups
    if not 1 <= top_k <= eligible:
        raise ValueError(f"top_k is {top_k}, but must be from 1 to the {eligible} experts that a token may choose")


def _groups(options: _Options) -> tuple[int, int]:
    """All groups are as good as one."""
    groups, top_groups = options.groups, options.top_groups
    return (1, 1) if top_groups is None or top_groups == groups else (int(groups), int(top_groups))


@custom_op("route", _check)
def _route(run: Backend, logits: Batch, bias: Tensor | None, options: _Options) -> tuple[Tensor, Tensor]:
    top_k, score, renormalize, _, _, group_score, scale = options
    sigmoid, top2 = score == "sigmoid", group_score == "top2"
    ids, weights = run.route(logits, bias, int(top_k), sigmoid, renormalize, *_groups(options), top2, scale)
    return weights, ids  # `opcheck` needs a floating-point result first


@_route.register_fake
def _(logits: Tensor, bias: Tensor | None, options: _Options) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], options.top_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int64)


@custom_op("route_backward")
def _gradient(
    run: Backend, grad: Batch, logits: Batch, ids: Batch, sigmoid: bool, renormalize: bool, scale: Factor
) -> Tensor:
    return run.route_backward(grad, logits, ids, sigmoid, renormalize, scale)


_gradient.register_fake(lambda grad, logits, *_: logits.new_empty(logits.shape))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    options = _Options(*inputs[2:])
    ctx.options = options.score == "sigmoid", options.renormalize, options.scale
    ctx.save_for_backward(inputs[0], output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    return None if grad is None else _gradient(grad, *ctx.saved_tensors, *ctx.options), *[None] * 8


_route.register_autograd(_backward, setup_context=_save)
