"""Lets sharded experts run the shared expert while their tokens travel."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from anymoe.ops.arguments import autocasts
from anymoe.private.torch import forward_gradients, saving_hooks, watched


class Beside:
    """The shared expert's call, which runs once: within the routed experts' call, or else after it."""

    wanted = False  # until this process has sharded something

    def __init__(self, shared: nn.Module, x: Tensor) -> None:
        self.shared, self.x = shared, x
        self.surroundings = self.now()
        self.result: Tensor | None = None

    def now(self) -> tuple[Any, ...]:
        """A checkpoint around the routed experts alone changes these, and would not repeat the shared one."""
        return torch.is_grad_enabled(), forward_gradients(), saving_hooks(), autocasts(self.x)

    def __call__(self) -> Tensor:
        if self.result is None:
            self.result = self.shared(self.x)
        return self.result


_waiting: ContextVar[Beside | None] = ContextVar("beside", default=None)


def routed_plus_shared(routed: nn.Module, shared: nn.Module, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    if watched() or not Beside.wanted:
        return routed(x, ids, weights) + shared(x)
    token = _waiting.set(beside := Beside(shared, x))
    try:
        y = routed(x, ids, weights)
    finally:
        _waiting.reset(token)
    return y + beside()


def take_beside() -> Callable[[], object] | None:
    """What there is to do now, while a transfer runs."""
    if (beside := _waiting.get()) is None or beside.now() != beside.surroundings:
        return None
    _waiting.set(None)
    return beside
