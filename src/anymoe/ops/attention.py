"""Attention over a paged cache, for generating. It has no gradients.

A cache is [pages, key heads, page size, D]. The caller answers for the pages and slots that it names being in it.
"""

from typing import Any

import torch
from torch import Tensor

from anymoe.operands import MOST_REQUESTS, Batch, Pages, Rotation, Sight
from anymoe.ops.arguments import FLOATS, check_tensor
from anymoe.ops.backend import Backend
from anymoe.ops.custom import custom_op

WIDEST_HEAD, LARGEST_GROUP = 256, 64


def store_keys(
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, keys: Tensor, values: Tensor, rotation: Rotation
) -> Tensor:
    """Put the rotated keys and the values [T,key heads,D] in the cache, and return the rotated queries [T,heads,D].

    A token's slot is `page * page size + place`, in int32, or -1 for padding.
    """
    return _store_keys(q, k, v, slots, keys, values, *rotation)


def attend(q: Tensor, keys: Tensor, values: Tensor, pages: Pages, sight: Sight) -> Tensor:
    """[T,heads,D of the values], for tokens that are in the cache. A request of length 0 is padding, and gets zeros."""
    return _attend(q, keys, values, *pages, *sight)


def _check_cache(q: Tensor, keys: Tensor, values: Tensor) -> None:
    check_tensor("q", q, ("T", "heads", "D"), FLOATS)
    check_tensor("keys", keys, ("pages", "key heads", "page size", q.shape[2]), (q.dtype,), q)
    check_tensor("values", values, (*keys.shape[:3], "D"), (q.dtype,), q)
    if keys.shape[2] not in (16, 32, 64, 128, 256):
        raise ValueError(f"a page has {keys.shape[2]} tokens, but must have a power of two from 16 to 256")
    if q.shape[1] % keys.shape[1] or q.shape[1] > LARGEST_GROUP * keys.shape[1]:
        raise ValueError(f"q has {q.shape[1]} heads, but must have 1 to {LARGEST_GROUP} for each of {keys.shape[1]}")
    if (width := max(keys.shape[3], values.shape[3])) > WIDEST_HEAD:
        raise ValueError(f"a head is {width} wide, but must be at most {WIDEST_HEAD}")


def _check_store(
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, keys: Tensor, values: Tensor, rotation: Rotation
) -> None:
    _check_cache(q, keys, values)
    for name, new, cache in (("k", k, keys), ("v", v, values)):
        check_tensor(name, new, (q.shape[0], cache.shape[1], cache.shape[3]), (q.dtype,), q)
    check_tensor("slots", slots, q.shape[:1], (torch.int32,), q)
    for name, gain in (("q_gain", rotation.q_gain), ("k_gain", rotation.k_gain)):
        if gain is not None:
            check_tensor(name, gain, q.shape[2:], FLOATS, q)
    if rotation.cos is not None:
        check_tensor("cos", rotation.cos, (q.shape[0], "n"), FLOATS, q)
        check_tensor("sin", rotation.sin, rotation.cos.shape, FLOATS, q)  # type: ignore[arg-type]
        if 2 * rotation.cos.shape[1] > q.shape[2]:
            raise ValueError(f"cos has {rotation.cos.shape[1]} columns, but must have at most half of {q.shape[2]}")


def _check_attend(q: Tensor, keys: Tensor, values: Tensor, pages: Pages, sight: Sight) -> None:
    _check_cache(q, keys, values)
    check_tensor("table", pages.table, ("N",), (torch.int32,), q)
    check_tensor("requests", pages.requests, (q.shape[0] if pages.decoding else "R", 4), (torch.int32,), q)
    if not pages.decoding and not 0 < pages.requests.shape[0] <= MOST_REQUESTS:
        raise ValueError(f"there are {pages.requests.shape[0]} requests, but must be 1 to {MOST_REQUESTS}")
    if sight.sinks is not None:
        check_tensor("sinks", sight.sinks, q.shape[1:2], FLOATS, q)
    if not (sight.scale > 0 and sight.window >= 0):
        raise ValueError(f"scale is {sight.scale} and window is {sight.window}, but must be positive")


@custom_op("store_keys", _check_store, mutates=("keys", "values"))
def _store_keys(
    run: Backend, q: Batch, k: Batch, v: Batch, slots: Batch, keys: Tensor, values: Tensor, rotation: Rotation
) -> Tensor:
    return run.store_keys(q, k, v, slots, keys, values, rotation)


@custom_op("attend", _check_attend)
def _attend(run: Backend, q: Batch, keys: Tensor, values: Tensor, pages: Pages, sight: Sight) -> Tensor:
    return run.attend(q, keys, values, pages, sight)


@_store_keys.register_fake
def _(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


@_attend.register_fake
def _(q: Tensor, keys: Tensor, values: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:2], values.shape[3])
