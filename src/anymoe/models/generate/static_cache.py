"""A model's one-token step as a function of tensors alone, which is what a CUDA graph can replay.

transformers' static cache will not do: its sliding-window and chunked layers count tokens in Python, and a graph would
freeze the count. Here every attention layer keeps all its keys, and windows are left to the attention.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticLayer

from anymoe.models.generate.cuda_graph import NoGraph
from anymoe.models.generate.paged import PAGE
from anymoe.models.private import ATTENTION_FUNCTIONS
from anymoe.operands import Pages, Sight
from anymoe.ops.attention import LARGEST_GROUP, WIDEST_HEAD, attend
from anymoe.private.torch import tree_leaves

_GROWING = ("DynamicLayer", "DynamicSlidingWindowLayer")  # by name, since subclasses hold more
_CONSTANT = ("LinearAttentionLayer", "DummyLayer")


class DecodeStep:
    """Feeds `token` [1,1] to the model, advances a cache of `capacity` tokens, and returns the logits [1,V].

    Args:
        arguments: what `generate` holds for the model after the prompt. Only the shapes are taken; `load` fills them.
    """

    def __init__(self, model: Any, arguments: dict[str, Any], capacity: int) -> None:
        cache = _find_cache(arguments)
        self.model, self.capacity = model, capacity
        self.token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        self.length = torch.zeros(1, dtype=torch.long, device=model.device)
        self.cache: Any = copy.copy(cache)
        self.cache.layers = [
            _FixedLayer(layer, capacity, self.length) if _holds_keys(layer) else copy.deepcopy(layer)
            for layer in cache.layers
        ]
        table = torch.arange(-(-capacity // PAGE), dtype=torch.int32, device=model.device)
        self.pages = Pages(table, table.new_tensor([[0, 1, 0, 0]]), True)
        # Multimodal models have several rows of positions.
        self.positions = torch.zeros_like(arguments["position_ids"][..., -1:])
        self.arguments = {"cache": self.cache, "position_ids": self.positions}

    def load(self, arguments: dict[str, Any], length: int) -> None:
        """Go on from where the prompt, or a smaller step, has got to: `length` tokens."""
        self.length.fill_(length)
        self.positions.copy_(arguments["position_ids"][..., -1:])
        for layer, source in zip(self.cache.layers, _find_cache(arguments).layers, strict=True):
            for mine, theirs in zip(_tensors(layer), _tensors(source), strict=True):
                if isinstance(layer, _FixedLayer):
                    kept = min(length, theirs.shape[2])  # a window has only the last few
                    mine.zero_()[:, :, length - kept : length] = theirs[:, :, :kept]
                else:
                    mine.copy_(theirs)

    def __call__(self) -> Tensor:
        before = [_tensors(layer) for layer in self.cache.layers]
        for layer in self.cache.layers:
            layer.written = False
        self.pages.requests[0, 2:3] = self.length + 1
        with self._own_attention():
            logits = self.model(input_ids=self.token, use_cache=True, **self.arguments).logits
        for layer, tensors in zip(self.cache.layers, before, strict=True):
            if list(map(id, _tensors(layer))) != list(map(id, tensors)):
                raise NoGraph("the model replaces its cache's tensors at every token")
        self.length += 1
        self.positions += 1
        return logits[:, -1]

    @contextmanager
    def _own_attention(self) -> Iterator[None]:
        """transformers' would copy the cache for each query head, and read all its capacity. Ours takes it as pages."""
        usual = ATTENTION_FUNCTIONS["sdpa"]
        kinds = getattr(self.model.config.get_text_config(decoder=True), "layer_types", None)

        def attention(
            module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
        ) -> Any:
            mask, index = attention_mask, getattr(module, "layer_idx", None)
            layer = None if index is None else self.cache.layers[index]
            plain = mask is not None and mask.dtype == torch.bool and mask.shape == (1, 1, 1, self.capacity)
            fits = max(key.shape[3], value.shape[3]) <= WIDEST_HEAD and query.shape[1] <= LARGEST_GROUP * key.shape[1]
            if not (isinstance(layer, _FixedLayer) and plain and fits) or options.get("position_bias") is not None:
                return usual(module, query, key, value, mask, **options)
            keys, values = (x[0].unflatten(1, (len(self.pages.table), -1)).transpose(0, 1) for x in (key, value))
            chunked = kinds is not None and kinds[index] == "chunked_attention"
            sight = Sight(options.get("scaling") or query.shape[3] ** -0.5, layer.window, chunked)
            return attend(query[:, :, 0], keys, values, self.pages, sight)[None], None

        ATTENTION_FUNCTIONS["sdpa"] = attention
        try:
            yield
        finally:
            ATTENTION_FUNCTIONS["sdpa"] = usual


def _find_cache(arguments: dict[str, Any]) -> DynamicCache:
    """The model's, if it has a form of fixed size."""
    if type(cache := arguments.get("cache")) is not DynamicCache or arguments.get("position_ids") is None:
        raise NoGraph("the model keeps its cache or its positions in a way of its own")
    for layer in cache.layers:
        if type(layer).__name__ not in (*_GROWING, *_CONSTANT, _FixedLayer.__name__):
            raise NoGraph(f"the model's cache has a {type(layer).__name__}, which anymoe cannot hold at a fixed size")
    return cache


def _holds_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


def _tensors(layer: Any) -> list[Tensor]:
    if _holds_keys(layer):
        return [layer.keys, layer.values]
    return [leaf for leaf in tree_leaves(vars(layer)) if isinstance(leaf, Tensor)]


class _FixedLayer(StaticLayer):
    """Keys and values [1,heads,capacity,width]. All layers share one `length` [1], which the step advances."""

    def __init__(self, like: Any, capacity: int, length: Tensor) -> None:
        super().__init__(max_cache_len=capacity)
        self.keys, self.values = (x.new_zeros(*x.shape[:2], capacity, x.shape[3]) for x in (like.keys, like.values))
        self.length, self.is_initialized, self.written = length, True, False
        self.window = getattr(like, "window", 0) or getattr(like, "sliding_window", 0)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.written = True
        keys, values = _tensors(self)
        return keys.index_copy_(2, self.length, key_states), values.index_copy_(2, self.length, value_states)

    def get_seq_length(self) -> Any:
        return self.length[0] + 1 if self.written else self.length[0]
