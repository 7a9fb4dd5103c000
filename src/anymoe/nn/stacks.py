"""Runs any module that holds stacked experts: ours, or one that `anymoe.models` has described.

Our adapters and sharding attach to such a module as attributes, PEFT's come as keywords, and all take effect here.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anymoe.activation import Activation
from anymoe.formats import Packed
from anymoe.nn.broadcasts import broadcast_packed_once
from anymoe.ops.experts.api import Adapter, experts

ADAPTER = "adapter"  # a child module, called with x for the keywords of `anymoe.experts`
SHARDING = "_anymoe_sharding"  # called in place of `run_stacks`, as (module, layout, x, ids, weights, **pairs)

nn.modules.module.register_module_module_registration_hook(broadcast_packed_once)

AnyActivation = str | Activation | Callable[[Tensor], Tensor]


class Layout(NamedTuple):
    """How a module holds its experts, and what they compute."""

    activation: AnyActivation
    gated: bool
    first: str = "gate_up_proj"  # the second projection is "down_proj", and a bias is "<projection>_bias"
    biased: bool = False
    transposed: bool = False  # [E,in,out]. A `Packed` never is
    interleaved: bool = False  # gate and up alternate
    weight_input: bool = False
    precision: str | None = None
    adapter_dropout: float = 0.0  # in this one call


class Stacks(NamedTuple):
    """The weights as `anymoe.experts` takes them."""

    gate_up: Tensor | Packed
    down: Tensor | Packed
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


# Each gives the layout of the modules that it knows, and None for any other.
DESCRIBERS: list[Callable[[Any], Layout | None]] = []


def layout_of(module: nn.Module) -> Layout | None:
    """None unless this module runs its experts through `run_experts`."""
    return next(filter(None, (describe(module) for describe in DESCRIBERS)), None)


def find_stacks(model: nn.Module) -> dict[str, tuple[nn.Module, Layout]]:
    """Every module of experts that runs on anymoe, by name."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}, but must be a torch.nn.Module")
    found = {name: (module, layout) for name, module in model.named_modules() if (layout := layout_of(module))}
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no experts that run on anymoe; a transformers model needs anymoe.patch first"
        )
    return found


def stacks_of(module: nn.Module, layout: Layout, local: Callable[[Any], Any] = lambda weight: weight) -> Stacks:
    """`local` sees each weight and bias as the module holds it."""
    names = (layout.first, "down_proj")
    gate_up, down = (local(getattr(module, name)) for name in names)
    biases = [local(getattr(module, f"{name}_bias")) if layout.biased else None for name in names]
    gate_up, down = (w.mT if layout.transposed and isinstance(w, Tensor) else w for w in (gate_up, down))
    return Stacks(gate_up, down, *biases)


def shapes_of(module: nn.Module, layout: Layout) -> tuple[torch.Size, torch.Size]:
    """[E,out,in] of the two stacks. Where they are sharded, of all the shares together."""
    gate_up, down, *_ = stacks_of(module, layout)
    if (sharding := getattr(module, SHARDING, None)) is None:
        return gate_up.shape, down.shape
    count, hidden, width = sharding.experts, down.shape[1], sharding.width or down.shape[2]
    return torch.Size((count, width * (1 + layout.gated), hidden)), torch.Size((count, hidden, width))


def run_stacks(stacks: Stacks, layout: Layout, x: Tensor, ids: Tensor, weights: Tensor, **keywords: Any) -> Tensor:
    return experts(
        x,
        ids,
        weights,
        stacks.gate_up,
        stacks.down,
        activation=layout.activation,
        gate_up_bias=stacks.gate_up_bias,
        down_bias=stacks.down_bias,
        interleaved=layout.interleaved and not callable(layout.activation),  # a callable splits its own input
        weight_input=layout.weight_input,
        precision=layout.precision,
        adapter_dropout=layout.adapter_dropout,
        **keywords,
    )


def rebound(module: nn.Module) -> bool:
    """Whether this one object has been given another class's forward, as Liger does, and so never reaches us."""
    forward = module.__dict__.get("forward")
    if isinstance(forward, partial):  # a `device_map` wraps the one that it finds
        forward = getattr(forward, "__wrapped__", None)
    return isinstance(forward, MethodType) and forward.__func__ is not type(module).forward


def joined(pairs: list[Adapter]) -> Adapter:
    """The sum of several adapters is one whose rank is the sum of theirs."""
    if len(pairs) == 1:
        return pairs[0]
    scaled = [pair[0] * pair[2] if len(pair) == 3 else pair[0] for pair in pairs]
    return torch.cat(scaled, 1), torch.cat([pair[1] for pair in pairs], 2)


def run_experts(
    module: nn.Module,
    layout: Layout,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    adapter_dropout: float = 0.0,
    **pairs: Adapter,
) -> Tensor:
    """The weighted sum [T,H] of the module's experts that ids [T,k] names for x [T,H]."""
    if adapter_dropout:
        layout = layout._replace(adapter_dropout=adapter_dropout)
    if (adapter := getattr(module, ADAPTER, None)) is not None:
        for name, pair in adapter(x).items():
            pairs[name] = joined([pairs[name], pair]) if name in pairs else pair
    if (sharding := getattr(module, SHARDING, None)) is not None:
        return sharding(module, layout, x, ids, weights, **pairs)
    return run_stacks(stacks_of(module, layout), layout, x, ids, weights, **pairs)
