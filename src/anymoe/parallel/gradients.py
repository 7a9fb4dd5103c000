"""The way from a share's DTensor to its values, and of its gradient back to whatever clips or scales it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from anymoe.private.torch import dtensor_parts, foreach_norm, gradient_hooks, take_in_foreach, tree_leaves, watched

_values, _spec, _assemble = dtensor_parts()


class _Locals(torch.autograd.Function):
    """`to_local` for all of a module's weights in one node, and without working out each gradient's layout anew."""

    @staticmethod
    def forward(ctx: Any, *weights: DTensor) -> tuple[Tensor, ...]:
        ctx.specs = [_spec(weight) for weight in weights]
        ctx.set_materialize_grads(False)
        return tuple([_values(weight).detach() for weight in weights])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[DTensor | None, ...]:
        return tuple([_spread(grad, spec) for grad, spec in zip(grads, ctx.specs, strict=True)])


def _spread(grad: Tensor | None, spec: Any) -> DTensor | None:
    if grad is None:
        return None
    if grad.requires_grad:  # for a gradient of this gradient
        return DTensor.from_local(grad, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)
    return _assemble(grad.contiguous(), spec)


def to_locals(weights: list[Any]) -> list[Any]:
    """The same list, with this rank's values in place of each DTensor."""
    if watched():
        return [weight.to_local() if isinstance(weight, DTensor) else weight for weight in weights]
    shares, trained, training = list(weights), [], torch.is_grad_enabled()
    for place, weight in enumerate(weights):
        if isinstance(weight, DTensor):
            if training and weight.requires_grad:
                trained.append(place)
            else:
                shares[place] = _values(weight)
    if trained:
        for place, share in zip(trained, _Locals.apply(*[weights[place] for place in trained]), strict=True):
            shares[place] = share
    return shares


class Gradient(DTensor):
    """A share's gradient, or its norm: a DTensor that may stand in one list with the plain tensors of other weights.

    `clip_grad_norm_` and `GradScaler` make such lists, which PyTorch refuses for a DTensor.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        ours = [tensor for tensor in tree_leaves((args, kwargs)) if type(tensor) is cls]
        _retype(ours, DTensor)
        try:
            result = _call(functools.partial(func, **kwargs or {}), getattr(func, "__name__", ""), args)
        finally:
            _retype(ours, cls)
        if func in (torch.linalg.vector_norm, foreach_norm):
            _retype([norm for norm in tree_leaves(result) if type(norm) is DTensor], cls)
        return result


take_in_foreach(Gradient)  # or clipping would go one by one


def _retype(tensors: list[Any], kind: type) -> None:
    for tensor in tensors:
        tensor.__class__ = kind


def _call(function: Callable[..., Any], name: str, args: Any) -> Any:
    tensors = args[0] if args and isinstance(args[0], list | tuple) else ()
    if "non_finite_check" in name:  # PyTorch shares an overflow only along the dimensions that cut the first tensor
        return _by_kind(
            function, [(t.device_mesh, t.placements) if isinstance(t, DTensor) else None for t in tensors], args
        )
    spread = [isinstance(tensor, DTensor) for tensor in tensors]
    if any(spread) and not all(spread):
        if name == "stack":
            return function([t.full_tensor() if isinstance(t, DTensor) else t for t in tensors], *args[1:])
        if "_foreach_" in name:
            return _by_kind(function, spread, args)
    return function(*args)


def _by_kind(function: Callable[..., Any], kinds: list[Any], args: Any) -> list[Tensor] | None:
    """An operator on lists, once for each kind of tensor."""
    results: dict[int, Tensor] = {}
    for kind in dict.fromkeys(kinds):
        places = [place for place, found in enumerate(kinds) if found == kind]
        part = function(*([arg[place] for place in places] if isinstance(arg, list | tuple) else arg for arg in args))
        results |= zip(places, part or (), strict=False)
    return [results[place] for place in sorted(results)] or None


@contextlib.contextmanager
def as_gradients(grads: list[Any]) -> Iterator[None]:
    """Within it, those that FSDP2 has made are `Gradient`s too."""
    _retype(spread := [grad for grad in grads if type(grad) is DTensor], Gradient)
    try:
        yield
    finally:
        _retype(spread, DTensor)


def _mark(weight: Tensor) -> None:
    if type(weight.grad) is DTensor:
        weight.grad.__class__ = Gradient


def mark_gradients(weights: list[Any]) -> None:
    """Makes the gradients `Gradient`s. `Module.to` leaves a DTensor's hooks listed but idle, so this renews them."""
    for weight in weights:
        if isinstance(weight, DTensor) and weight.requires_grad and weight.is_leaf:
            hooks = gradient_hooks.__get__(weight)
            if hooks and _mark in hooks.values():
                gradient_hooks.__set__(weight, hooks)
            else:
                weight.register_post_accumulate_grad_hook(_mark)
