"""A model's one-token step as a function of tensors alone, which is what a CUDA graph can replay.

transformers' static cache will not do: its sliding-window and chunked layers count tokens in Python, and a graph would
freeze the count. Here every attention layer keeps all its keys, and windows are left to the model's own masks.
"""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache, StaticLayer

from anymoe.models.generate.cuda_graph import NoGraph
from anymoe.models.private import ATTENTION_FUNCTIONS
from anymoe.private.torch import tree_leaves

_GROWING = ("DynamicLayer", "DynamicSlidingWindowLayer")  # by name, since subclasses hold more
_CONSTANT = ("LinearAttentionLayer", "DummyLayer")
_FEW_HEADS, _LONG = 8, 2048  # where attention in pieces pays: on an H200, 1.3x at this length and 3x at 16,384
_PIECE = 256  # divides every capacity


class DecodeStep:
    """Feeds `token` [1,1] to the model, advances a cache of `capacity` tokens, and returns the logits [1,V].

    Args:
        arguments: what `generate` holds for the model after the prompt. Only the shapes are taken; `load` fills them.
    """

    def __init__(self, model: Any, arguments: dict[str, Any], capacity: int) -> None:
        name, cache = find_cache(arguments)
        self.model, self.capacity = model, capacity
        self.token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        self.length = torch.zeros(1, dtype=torch.long, device=model.device)
        self.cache: Any = copy.copy(cache)
        self.cache.layers = [
            _FixedLayer(layer, capacity, self.length) if _holds_keys(layer) else copy.deepcopy(layer)
            for layer in cache.layers
        ]
        # Multimodal models have several rows of positions.
        self.positions = torch.zeros_like(arguments["position_ids"][..., -1:])
        self.arguments = {name: self.cache, "position_ids": self.positions}

    def load(self, arguments: dict[str, Any], length: int) -> None:
        """Go on from where the prompt, or a smaller step, has got to: `length` tokens."""
        self.length.fill_(length)
        self.positions.copy_(arguments["position_ids"][..., -1:])
        for layer, source in zip(self.cache.layers, find_cache(arguments)[1].layers, strict=True):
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
        with _ScalarsOnDevice(), _grouped_attention():
            logits = self.model(input_ids=self.token, use_cache=True, **self.arguments).logits
        for layer, tensors in zip(self.cache.layers, before, strict=True):
            if list(map(id, _tensors(layer))) != list(map(id, tensors)):
                raise NoGraph("the model replaces its cache's tensors at every token")
        self.length += 1
        self.positions += 1
        return logits[:, -1]


def find_cache(arguments: dict[str, Any]) -> tuple[str, DynamicCache]:
    """The cache and its keyword, which differs between transformers' releases, if it has a form of fixed size."""
    caches = [(name, value) for name, value in arguments.items() if type(value) is DynamicCache]
    if not caches or arguments.get("position_ids") is None:
        raise NoGraph("the model keeps its cache or its positions in a way of its own")
    for layer in caches[0][1].layers:
        if type(layer).__name__ not in (*_GROWING, *_CONSTANT, _FixedLayer.__name__):
            raise NoGraph(f"the model's cache has a {type(layer).__name__}, which anymoe cannot hold at a fixed size")
    return caches[0]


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

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.written = True
        keys, values = _tensors(self)
        return keys.index_copy_(2, self.length, key_states), values.index_copy_(2, self.length, value_states)

    def get_seq_length(self) -> Any:
        return self.length[0] + 1 if self.written else self.length[0]


class _ScalarsOnDevice(TorchFunctionMode):
    """`torch.tensor(0.0, device=...)`, as in transformers 5.17's masks, is a copy from the host. A fill is not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and args and isinstance(args[0], int | float):
            return torch.full((), *args, **kwargs or {})
        return func(*args, **kwargs or {})


@contextmanager
def _grouped_attention() -> Iterator[None]:
    """Given a mask, transformers copies the whole cache for each query head. Let a group's heads be rows instead."""
    usual = ATTENTION_FUNCTIONS["sdpa"]

    @functools.cache  # or each layer would convert the mask again
    def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
        mask, (_, heads, rows, width) = attention_mask, query.shape
        plain = mask is not None and mask.dtype == torch.bool and mask.shape[1] == rows == 1
        if not plain or options.get("position_bias") is not None:
            return usual(module, query, key, value, mask, **options)
        groups, scale = query.reshape(1, key.shape[1], -1, width), options.get("scaling") or width**-0.5
        if key.shape[1] <= _FEW_HEADS and key.shape[2] >= _LONG:
            out = _attend_in_pieces(groups[0], key[0], value[0], additive(mask, torch.float32)[0], scale)
        else:
            out = F.scaled_dot_product_attention(groups, key, value, additive(mask, key.dtype), scale=scale)
        return out.reshape(1, 1, heads, -1), None

    ATTENTION_FUNCTIONS["sdpa"] = attend
    try:
        yield
    finally:
        ATTENTION_FUNCTIONS["sdpa"] = usual


def _attend_in_pieces(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """[heads,rows,width]. PyTorch's masked kernels give a head's whole cache to one block, and leave the GPU idle."""
    weights = torch.baddbmm(mask, query.float(), key.float().mT, alpha=scale).softmax(-1).to(value.dtype)
    return (weights.unflatten(2, (-1, _PIECE)).transpose(1, 2) @ value.unflatten(1, (-1, _PIECE))).sum(1)
