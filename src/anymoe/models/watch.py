"""Finds a model's routers, and stands around its forward passes and its `generate` for the length of a block."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Cache, GenerationMixin, PreTrainedModel

from anymoe.models.overriding import replaced
from anymoe.models.routers import Formula, formula_of


class Router(NamedTuple):
    module: Any
    formula: Formula
    layer: int  # among the MoE layers. PEFT's `modules_to_save` gives a layer several routers, of which one runs


class Span(NamedTuple):
    """The tokens of one forward pass."""

    batch: int
    start: int  # how many the cache holds already
    end: int
    cached: bool  # whether the caller asked for a cache, so that more passes may follow
    embedded: bool  # whether they came as embeddings


class _Override:
    """Stands in an object's dictionary for one of its functions."""

    def __init__(self, function: Callable[..., Any], original: Callable[..., Any]) -> None:
        self.function, self.__wrapped__ = function, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> Any:
        raise RuntimeError("the model is inside record_routing or replay_routing, but must be outside to be copied")


def overridden(owner: Any, name: str, function: Callable[..., Any]) -> AbstractContextManager[None]:
    """Has `function(original, ...)` take the calls. A hook would miss PEFT's, which calls `forward` itself."""
    return replaced(owner, **{name: _Override(function, getattr(owner, name))})


def eagerly() -> Any:
    """A context. Compiled code takes no notice of hooks that came after it."""
    return torch.compiler.set_stance("force_eager")


def _routers(name: str, block: nn.Module, layer: int) -> list[Router]:
    children = dict(block.named_children())
    router = children.get("router", children.get("gate"))
    if router is not None:
        wrapper = type(router).__module__.startswith(("peft.", "torch.distributed."))
        modules = router.modules() if wrapper else [router]
        if found := [Router(module, formula, layer) for module in modules if (formula := formula_of(module))]:
            return found
    kind = type(block if router is None else router).__name__
    raise ValueError(f"the router of {name} is {kind}, but must be one whose code anymoe knows, with its own forward")


class Watcher:
    """A subclass says what happens around a forward pass, and around `generate`."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
        modules = dict(model.named_modules())
        blocks = {name: module for name, module in modules.items() if "experts" in dict(module.named_children())}
        owners = [
            module
            for name, module in modules.items()
            if isinstance(module, PreTrainedModel) and all(not name or block.startswith(f"{name}.") for block in blocks)
        ]
        if not blocks or not owners:
            kind = type(model).__name__
            raise ValueError(f"model is a {kind}, but must be one transformers model with routers that anymoe knows")
        self.routers = [router for i, (name, block) in enumerate(blocks.items()) for router in _routers(name, block, i)]
        self.layers, self.generating = len(blocks), False
        self.trunk = owners[-1]  # the innermost, which every way of calling the model reaches
        self.generators = [owner for owner in owners if isinstance(owner, GenerationMixin)]
        self.parameters = list(inspect.signature(self.trunk.forward).parameters)

    def around_pass(self, span: Span) -> AbstractContextManager[None]:
        raise NotImplementedError

    def generate(self, run: Callable[..., Any], setting: Callable[[str], Any]) -> Any:
        """`run` takes further keywords for `generate`, and `setting` gives the value that one of them has."""
        raise NotImplementedError

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with eagerly(), contextlib.ExitStack() as stack:
            stack.enter_context(overridden(self.trunk, "forward", self._forward))
            for model in self.generators:
                stack.enter_context(overridden(model, "generate", functools.partial(self._generate, model)))
            yield

    def check_ran(self, count: int) -> None:
        if count != self.layers:
            raise RuntimeError(f"the pass called {count} routers, but must call one in each of {self.layers} layers")

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.parameters, args, strict=False)) | kwargs
        embedded = given.get("input_ids") is None
        cache = next((given[name] for name in ("cache", "past_key_values") if given.get(name) is not None), None)
        if not isinstance(cache, Cache | None):  # continuous batching's mixes sequences in one row
            raise TypeError(f"the cache is a {type(cache).__name__}, but must be a transformers.Cache")
        if (tokens := given.get("inputs_embeds" if embedded else "input_ids")) is None:
            raise ValueError("the pass has no tokens, but must have input_ids or inputs_embeds")
        start = 0 if cache is None else int(cache.get_seq_length())
        cached = cache is not None or bool(given.get("use_cache"))
        with self.around_pass(Span(len(tokens), start, start + tokens.shape[1], cached, embedded)):
            return forward(*args, **kwargs)

    def _generate(self, model: Any, generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        configs = args[1] if len(args) > 1 else kwargs.get("generation_config"), model.generation_config

        def setting(name: str) -> Any:
            values = kwargs.get(name), *(getattr(config, name, None) for config in configs)
            return next((value for value in values if value is not None), None)

        if (scale := setting("guidance_scale")) not in (None, 1):
            raise ValueError(f"guidance_scale is {scale}, but must be 1, since guidance routes a second sequence")
        self.generating = True
        try:
            return self.generate(lambda **more: generate(*args, **kwargs | more), setting)
        finally:
            self.generating = False
