"""Custom operators that step aside when nothing is watching.

Compilers, dispatch modes and tensor subclasses need `torch.library.custom_op`. For ordinary tensors in eager code it
only costs time, about as much as a launch.
"""

import inspect
import typing
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anymoe.ops.backend import Step
from anymoe.private.torch import ordinary, watched


def trains(arguments: Any) -> bool:
    """Whether autograd would record a call on these."""
    if torch.is_grad_enabled():
        for argument in arguments:
            if isinstance(argument, Tensor) and argument.requires_grad:
                return True
    return False


class CustomOp:
    """Called with positional arguments only, none left out. The results that get a gradient must not be views.

    A result that is None comes back as an empty tensor where something is watching.
    """

    def __init__(self, name: str, function: Callable[..., Any], mutates: tuple[str, ...] = ()) -> None:
        self._function, self._step = function, function if isinstance(function, Step) else None
        types = dict((self._step.function if self._step else function).__annotations__)
        results = typing.get_args(types.pop("return"))

        def whole(*arguments: Any) -> Any:
            return _without_none(function(*arguments), arguments)

        whole.__annotations__ = self._step.types if self._step else types
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        whole.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [inspect.Parameter(key, kind, annotation=hint) for key, hint in typing.get_type_hints(whole).items()],
            return_annotation=tuple[(Tensor,) * len(results)] if results else Tensor,  # type: ignore[misc]
        )
        self._operator = torch.library.custom_op(f"anymoe::{name}", whole, mutates_args=mutates)
        self._recorded: Callable[..., Any] = self._operator  # which raises in backward unless one is registered

    def register_fake(self, fake: Callable[..., Any]) -> Callable[..., Any]:
        group = self._step.grouped if self._step else tuple
        self._operator.register_fake(lambda *arguments: _without_none(fake(*group(arguments)), arguments))
        return fake

    def register_autograd(self, backward: Callable[..., Any], *, setup_context: Callable[..., None]) -> None:
        self._operator.register_autograd(backward, setup_context=setup_context)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = self._run(inputs)
            setup_context(ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        name = (self._step.function if self._step else self._function).__name__
        self._recorded = type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    def __call__(self, *arguments: Any) -> Any:
        if watched():
            return self._watched(arguments)
        return self._recorded(*arguments) if trains(arguments) else self._run(arguments)

    def _run(self, arguments: tuple[Any, ...]) -> Any:
        if self._step is not None and (results := self._step.replay(arguments)) is not None:
            return results
        if all(ordinary(argument) for argument in arguments if isinstance(argument, Tensor)):
            return self._function(*arguments)
        return self._watched(arguments)

    def _watched(self, arguments: tuple[Any, ...]) -> Any:
        if self._step is not None:
            self._step.check(arguments)
        return self._operator(*arguments)


def _without_none(results: Any, arguments: tuple[Any, ...]) -> Any:
    if not isinstance(results, tuple):
        return results
    return tuple(arguments[0].new_empty(0) if result is None else result for result in results)


def custom_op(
    name: str, check: Callable[..., None] | None = None, mutates: tuple[str, ...] = ()
) -> Callable[[Callable[..., Any]], CustomOp]:
    """The decorator that makes `anymoe::name` of a step, which changes only the arguments that `mutates` names."""
    return lambda function: CustomOp(name, Step(function, check), mutates)
