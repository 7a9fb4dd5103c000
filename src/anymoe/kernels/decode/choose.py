"""Chooses among the forward passes for few tokens, each of which is the whole of `anymoe.experts`."""

from collections.abc import Callable

import torch

from anymoe.formats.codes import Codes, Stack
from anymoe.kernels.decode.few_tokens import few_rows_experts, few_rows_pay
from anymoe.kernels.decode.one_token import one_token_experts, one_token_pays
from anymoe.kernels.decode.packed import few_packed_experts, few_packed_pay


def few_experts(ids: torch.Tensor, gate_up: Stack, down: Stack) -> Callable[..., torch.Tensor] | None:
    """The one that pays, or None where sorting the tokens does."""
    if isinstance(gate_up, Codes) and isinstance(down, Codes):
        return few_packed_experts if few_packed_pay(ids.numel(), gate_up, down) else None
    if isinstance(gate_up, Codes) or isinstance(down, Codes):
        return None
    if one_token_pays(ids, gate_up, down):
        return one_token_experts
    return few_rows_experts if few_rows_pay(ids.numel(), down.shape[0]) else None
