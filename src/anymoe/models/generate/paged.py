"""A model's forward pass for a batch of requests, side by side in one row, over a paged cache."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface

from anymoe.models.private import ATTENTION_IMPLEMENTATION
from anymoe.operands import Pages, Rotation, Sight
from anymoe.ops.attention import attend, store_keys

PAGE = 64  # tokens
_NAME = "anymoe_paged"
_HARMLESS = {"dropout", "sliding_window", "position_ids"}  # among an attention's keywords. The cache knows the window


class Unfit(Exception):
    """Why a model cannot be run in some way."""


class CacheLayer(NamedTuple):
    """[pages,heads,PAGE,D]. A layer with a window keeps all its keys too, so that any prefix can be shared."""

    keys: Tensor
    values: Tensor
    window: int

    def resized(self, pages: int) -> "CacheLayer":
        keys, values = (x.new_empty(pages, *x.shape[1:]) for x in self[:2])
        return CacheLayer(keys, values, self.window)


class Rows(NamedTuple):
    """A batch. All is int32, and [T] unless it says otherwise."""

    ids: Tensor
    positions: Tensor
    slots: Tensor
    wanted: Tensor  # [n]: the rows whose logits are
    pages: Pages
    cache: list[CacheLayer]

    def attend(self, layer: int, qkv: Any, rotation: Rotation, scale: float, sinks: Tensor | None) -> Tensor:
        keys, values, window = self.cache[layer]
        slots, table, requests = (x.to(keys.device) for x in (self.slots, *self.pages[:2]))
        q = store_keys(qkv[0], qkv[1], qkv[2], slots, keys, values, rotation)
        return attend(q, keys, values, Pages(table, requests, self.pages.decoding), Sight(scale, window, False, sinks))


Forward = Callable[[Rows], Tensor]  # gives the logits [n,V]
_rows: ContextVar[Rows] = ContextVar("rows")


def own_forward(model: Any, rows: Rows) -> Tensor:
    """The model's own layers, around our attention."""
    config, token = model.config.get_text_config(decoder=True), _rows.set(rows)
    usual = getattr(config, ATTENTION_IMPLEMENTATION)
    setattr(config, ATTENTION_IMPLEMENTATION, _NAME)
    try:
        ids, positions = rows.ids[None].long(), rows.positions[None].long()
        return model(input_ids=ids, position_ids=positions, logits_to_keep=rows.wanted, use_cache=False).logits[0]
    finally:
        setattr(config, ATTENTION_IMPLEMENTATION, usual)
        _rows.reset(token)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name, option in (options | {"mask": attention_mask}).items():
        if name not in _HARMLESS and isinstance(option, Tensor | float | int) and not isinstance(option, bool):
            raise Unfit(f"its attention takes a {name}")
    qkv = [x[0].transpose(0, 1) for x in (query, key, value)]
    return _rows.get().attend(module.layer_idx, qkv, Rotation(), scaling or query.shape[3] ** -0.5, s_aux)[None], None


AttentionInterface.register(_NAME, _attention)


def empty_cache(cache: Any) -> list[CacheLayer]:
    """One page for each layer of a cache that the model has filled."""
    layers = []
    for layer in cache.layers:
        if (kind := type(layer).__name__) not in ("DynamicLayer", "DynamicSlidingWindowLayer"):
            raise Unfit(f"its cache has a {kind}")
        keys, values = (
            torch.empty_like(x[:, :, :1].expand(1, -1, PAGE, -1)).contiguous() for x in (layer.keys, layer.values)
        )
        layers.append(CacheLayer(keys, values, layer.sliding_window if layer.is_sliding else 0))
    return layers
