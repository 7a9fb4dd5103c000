"""Bad arguments raise before any launch, and say which one is wrong, what it got and what it needs."""

import functools

import pytest
import torch

import anymoe
from calls import experts_call, grouped_mm_call, replace


def empty(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.empty(shape, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": empty(2, 8, 64)}, ValueError, r"x has shape \[2, 8, 64\], but must be \[T, H\]"),
        (
            {"x": empty(16, 64, dtype=torch.float64)},
            TypeError,
            "x has dtype torch.float64, but must have torch.bfloat16",
        ),
        ({"x": [1.0]}, TypeError, "x is a list, but must be a tensor"),
        ({"ids": empty(15, 2, dtype=torch.int64)}, ValueError, r"ids has shape \[15, 2\], but must be \[16, k\]"),
        ({"ids": empty(16, 2)}, TypeError, "ids has dtype torch.bfloat16, but must have torch.int64"),
        ({"weights": empty(16, 3)}, ValueError, r"weights has shape \[16, 3\], but must be \[16, 2\]"),
        ({"gate_up": empty(4, 64, 128)}, ValueError, r"gate_up has shape \[4, 64, 128\], but must be \[4, 128, 64\]"),
        ({"down": empty(4, 64, 64, dtype=torch.float32)}, TypeError, "down has dtype torch.float32.*the input"),
        ({"down": empty(4, 64, 64, device="meta")}, ValueError, "down is on meta, but must be on cpu, as the input"),
        ({"down": empty(0, 64, 64), "gate_up": empty(0, 128, 64)}, ValueError, "down is empty"),
        ({"gate_up_bias": empty(4, 64)}, ValueError, r"gate_up_bias has shape \[4, 64\], but must be \[4, 128\]"),
        ({"down_bias": empty(64)}, ValueError, r"down_bias has shape \[64\], but must be \[4, 64\]"),
        ({"activation": "swish"}, ValueError, "activation is 'swish', but must be .* swiglu"),
        ({"activation": torch.tanh, "interleaved": True}, ValueError, "interleaved is True"),
        ({"activation": "relu"}, ValueError, r"gate_up has shape \[4, 128, 64\], but must be \[4, 64, 64\]"),
        ({"activation": torch.tanh}, ValueError, r"the result of activation has shape \[32, 128\], .* \[32, 64\]"),
    ],
)
def test_experts(changes, error, message):
    with pytest.raises(error, match=message):
        replace(experts_call("cpu"), **changes)()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": empty(2, 32, 64)}, ValueError, r"b has shape \[2, 32, 64\], but must be \[G, 64, N\]"),
        ({"offs": empty(3, dtype=torch.int32)}, ValueError, r"offs has shape \[3\], but must be \[2\]"),
        ({"offs": empty(2)}, TypeError, "offs has dtype torch.bfloat16"),
        ({"a": empty(1, 64).expand(2**30 + 1, 64)}, ValueError, "a makes 1073741825 rows, but the limit is 1073741824"),
    ],
)
def test_grouped_mm(changes, error, message):
    with pytest.raises(error, match=message):
        replace(grouped_mm_call("cpu", [3, 4]), **changes)()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top_k": 0}, "top_k is 0, but must be from 1 to the 8 experts"),
        ({"top_k": 3, "groups": 4, "top_groups": 1}, "top_k is 3, but must be from 1 to the 2 experts"),
        ({"top_k": None}, "top_k is None, but must be an integer"),
        ({"score": "relu"}, "score is 'relu'"),
        ({"scale": "2"}, "scale is '2', but must be a number"),
        ({"group_score": "sum"}, "group_score is 'sum'"),
        ({"groups": 3}, "groups is 3, but must divide the 8 experts"),
        ({"groups": 2, "top_groups": 3}, "top_groups is 3"),
        ({"groups": 8, "top_groups": 4}, "must be 'max' for groups of one expert"),
        ({"bias": empty(7)}, r"bias has shape \[7\], but must be \[8\]"),
        ({"logits": empty(1, 8193)}, "logits has 8193 experts"),
    ],
)
def test_route(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        replace(functools.partial(anymoe.route, empty(4, 8), 2), **changes)()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"function": "swish"}, "function is 'swish'"),
        ({"alpha": torch.inf}, "alpha is inf"),
        ({"limit": 0}, "limit is 0"),
        ({"function": "gelu", "alpha": 2}, "alpha is 2"),
        ({"gated": False, "up_offset": 1}, "up_offset is 1"),
    ],
)
def test_activation(fields, message):
    with pytest.raises(ValueError, match=message):
        anymoe.Activation(**fields)
