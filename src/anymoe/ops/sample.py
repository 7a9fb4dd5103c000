"""The sampler."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anymoe.operands import Batch, Steering
from anymoe.ops.arguments import FLOATS, check_tensor
from anymoe.ops.backend import Backend
from anymoe.ops.custom import custom_op


class Settings(NamedTuple):
    """One row's. The penalties need a slot."""

    temperature: float = 0  # 0 is greedy
    top_k: int = 0  # 0 is all
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    slot: int = -1  # its row of the `Steering`, if it has one


def sample(logits: Tensor, settings: Tensor, seeds: Tensor, steering: Steering) -> Tensor:
    """A token for each row of logits [R,V], in int32, or -1 where no score is finite or one is NaN.

    Bias, penalties, grammar, temperature, top-k, top-p and min-p apply in that order. Tokens that tie are kept or cut
    together. A row's token depends on no other row.

    Args:
        settings: [R,8] in fp32, each row a `Settings`.
        seeds: [R] in int64. Draws are independent if their seeds are at least V apart.
    """
    return _sample(logits, settings, seeds, *steering)


def _check(logits: Tensor, settings: Tensor, seeds: Tensor, steering: Steering) -> None:
    check_tensor("logits", logits, ("R", "V"), FLOATS)
    check_tensor("settings", settings, (logits.shape[0], len(Settings._fields)), (torch.float32,), logits)
    check_tensor("seeds", seeds, logits.shape[:1], (torch.int64,), logits)
    check_tensor("bias", steering.bias, ("slots", logits.shape[1]), (torch.float32,), logits)
    check_tensor("seen", steering.seen, steering.bias.shape, (torch.int32,), logits)
    check_tensor("allowed", steering.allowed, steering.bias.shape, (torch.uint8,), logits)


@custom_op("sample", _check)
def _sample(run: Backend, logits: Batch, settings: Batch, seeds: Batch, steering: Steering) -> Tensor:
    return run.sample(logits, settings, seeds, steering)


@_sample.register_fake
def _(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.int32)
