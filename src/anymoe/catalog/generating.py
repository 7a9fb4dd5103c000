"""Calls of the operators that generate text, as functions that change none of their arguments."""

import functools
from typing import Any

import torch
from torch import Tensor

from anymoe.operands import Pages, Rotation, Sight, Steering
from anymoe.ops.attention import attend, store_keys
from anymoe.ops.matvec import add_norm_matvec, matvec
from anymoe.ops.sample import Settings, sample
from anymoe.shapes import Shape

_PAGE, _PAST = 64, 70
_SETTINGS = [Settings(), Settings(0.7, 5, 0.9), Settings(1.5, 0, 0.8, 0.01, 1.3, 0.2, 0.4, 1), Settings(1, slot=0)]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    requests: Tensor,
    *,
    decoding: bool,
    window: int = 0,
    chunked: bool = False,
    sinks: Tensor | None = None,
    **rotation: Any,
) -> Tensor:
    """One layer's attention, on a copy of its cache."""
    keys, values = keys.clone(), values.clone()
    q = store_keys(q, k, v, slots, keys, values, Rotation(**rotation))
    return attend(q, keys, values, Pages(table, requests, decoding), Sight(0.125, window, chunked, sinks))


def attention_call(
    shape: Shape, tokens: int, dtype: torch.dtype, device: Any, decoding: bool
) -> functools.partial[Any]:
    """Requests with a past, on pages in reverse order. Biased experts stand for gpt-oss, with its window and sinks."""
    rows = [1] * min(tokens, 3) if decoding else [1] * min(tokens, 1) + [max(0, min(tokens, 8192) - 1)]
    pages = [-(-(_PAST + count) // _PAGE) for count in rows]
    requests = [(sum(rows[:at]), count, _PAST + count, sum(pages[:at])) for at, count in enumerate(rows)]
    table = [*reversed(range(sum(pages)))]
    slots = [
        table[first + place // _PAGE] * _PAGE + place % _PAGE
        for _, _, length, first in requests
        for place in range(_PAST, length)
    ]
    T, width = len(slots), min(shape.hidden // 2, 128)
    normal = functools.partial(torch.randn, dtype=dtype, device=device)
    integers = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    options: dict[str, Any] = {"cos": normal(T, width // 2).cos(), "sin": normal(T, width // 2).sin()}
    if shape.biased:
        options |= {"window": 40, "sinks": normal(4)}
    else:
        options |= {"q_gain": normal(width), "k_gain": normal(width), "eps": 1e-6}
    q, k, v = (normal(T, heads, width) for heads in (4, 2, 2))
    keys, values = (normal(len(table), 2, _PAGE, width) for _ in range(2))
    tensors = q, k, v, integers(slots), keys, values, integers(table), integers(requests).view(-1, 4)
    return functools.partial(attention, *tensors, decoding=decoding, **options)


def matvec_call(shape: Shape, tokens: int, dtype: torch.dtype, device: Any, norms: bool) -> functools.partial[Any]:
    normal = functools.partial(torch.randn, dtype=dtype, device=device)
    x, weight = normal(1, shape.hidden), normal(shape.intermediate, shape.hidden) * shape.hidden**-0.5
    bias = normal(shape.intermediate) if shape.biased else None
    if norms:
        return functools.partial(add_norm_matvec, x, normal(1, shape.hidden), normal(shape.hidden), 1e-6, weight, bias)
    return functools.partial(matvec, x, weight, bias)


def sampler(logits: Tensor, settings: Tensor, seeds: Tensor, bias: Tensor, seen: Tensor, allowed: Tensor) -> Tensor:
    return sample(logits, settings, seeds, Steering(bias, seen, allowed))


def sampler_call(shape: Shape, tokens: int, dtype: torch.dtype, device: Any) -> functools.partial[Any]:
    rows, size = min(tokens, len(_SETTINGS)), 2 * shape.hidden
    settings = torch.tensor(_SETTINGS[:rows], dtype=torch.float32, device=device).view(-1, len(Settings._fields))
    seeds, bias = torch.randint(2**62, (rows,), device=device), torch.randn(2, size, device=device)
    seen, allowed = (torch.randint(4, bias.shape, dtype=kind, device=device) for kind in (torch.int32, torch.uint8))
    return functools.partial(
        sampler, torch.randn(rows, size, dtype=dtype, device=device), settings, seeds, bias, seen, allowed
    )
