"""Steps: functions of a back end and tensors, which run on the Triton kernels or in plain PyTorch."""

import functools
import importlib
import inspect
import os
import typing
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anymoe.operands import VARIES
from anymoe.ops import plain
from anymoe.private.torch import in_forward_mode, ordinary

Backend = Any  # `anymoe.kernels` or `anymoe.ops.plain`, which has the same launchers
MOST_PLANS = 128  # of one step
_steps: list["Step"] = []


@functools.cache
def _say_once(kind: str) -> None:
    warnings.warn(f"anymoe has no kernels for {kind}, so it runs plain PyTorch there, which is slower", stacklevel=1)


def backend_for(device: torch.device) -> Backend:
    """Only the kernels import Triton."""
    if device.type not in ("cuda", "cpu", "meta"):
        _say_once(device.type)
        return plain
    plainly = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1"
    return plain if plainly else importlib.import_module("anymoe.kernels")


class Step:
    """Calls `function(backend, *arguments)` on the device of its first tensor; on a GPU, through a plan.

    It is called with each NamedTuple among its parameters spread out, as operators and autograd need them. `check`
    gets the arguments too, but only when no plan serves them: one that does has guards for all that `check` asked.
    """

    def __init__(self, function: Callable[..., Any], check: Callable[..., None] | None = None) -> None:
        self.function, self._check = function, check
        self.plans: tuple[Any, ...] = ()  # the last used first. Replaced whole, so threads need no lock
        self.types: dict[str, Any] = {}  # of the parameters as they are spread
        self._groups: list[tuple[Any, int, int]] = []
        _steps.append(self)
        _, *parameters = inspect.signature(function).parameters.values()
        for parameter in parameters:
            kind, start = parameter.annotation, len(self.types)
            if hasattr(kind, "_fields"):
                self.types |= {f"{parameter.name}_{name}": part for name, part in kind.__annotations__.items()}
                self._groups.append((kind, start, len(self.types)))
            else:
                self.types[parameter.name] = kind
                self._groups.append((None, start, start + 1))

    def grouped(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments as the function takes them."""
        named = [arguments[start] if kind is None else kind(*arguments[start:end]) for kind, start, end in self._groups]
        return [*named, *arguments[len(self.types) :]]

    def check(self, arguments: Sequence[Any]) -> None:
        if self._check is not None:
            self._check(*self.grouped(arguments))

    def replay(self, arguments: Sequence[Any]) -> Any:
        """The results if a plan serves the call, and otherwise None."""
        plans = self.plans
        for plan in plans:
            if (results := plan(arguments)) is not None:
                if plan is not plans[0]:
                    self.plans = (plan, *[other for other in self.plans if other is not plan])[:MOST_PLANS]
                return results
        return None

    def __call__(self, *arguments: Any) -> Any:
        if (results := self.replay(arguments)) is not None:
            return results
        self.check(arguments)
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        device = tensors[0].device
        if (run := backend_for(device)) is plain:
            return self.function(run, *self.grouped(arguments))
        with torch.accelerator.device_index(device.index):  # Triton launches on the current device
            if run.can_plan() and all(map(ordinary, tensors)) and not in_forward_mode():
                plan = self._plan(run, arguments, device)
                if (results := plan(arguments)) is not None:  # unless another thread has changed a setting
                    self.plans = (plan, *self.plans)[:MOST_PLANS]
                    return results
            return self.function(run, *self.grouped(arguments))

    def _plan(self, run: Backend, arguments: Sequence[Any], device: torch.device) -> Any:
        for name, tensor in zip(self.types, arguments, strict=False):
            if isinstance(tensor, Tensor) and tensor.numel() and not tensor.untyped_storage().nbytes():
                raise RuntimeError(f"{name} has no memory: under FSDP, call the module that holds it, which gathers it")

        def checked(*traced: Any) -> Any:
            self.check(traced)
            return self.function(run, *self.grouped(traced))

        varying = [*map(_varies, self.types.values())]
        return run.make_plan(checked, arguments, varying + varying[-1:] * len(arguments), device)


def forget_plans() -> None:
    """For whoever changes a table that the launchers read, as a search for tiles does."""
    for step in _steps:
        step.plans = ()


def _varies(kind: Any) -> bool:
    return kind is VARIES or any(map(_varies, typing.get_args(kind)))
