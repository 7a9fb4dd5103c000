"""Finds the routers of experts that were given to `shard_experts` alone, so that the ranks can compare those too.

A module does not know its parent. But the parent is calling it, and the routing's autograd graph starts at the router.
"""

import inspect
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from anymoe.parallel.link import Layer, Link

_NAMES = ("router", "gate")  # ours and transformers'


class Routers:
    def __init__(self) -> None:
        self.missing: set[int] = set()  # the numbers of the layers whose router is not known yet
        self.modules: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        self.candidates, self.leaves = (weakref.WeakValueDictionary[str, Tensor]() for _ in range(2))

    def weights(self) -> list[tuple[str, Tensor]]:
        """Only matrices: the first FSDP leaves each rank a flat piece of its own."""
        named = [item for name, module in self.modules.items() for item in module.named_parameters(name)]
        return [(name, weight) for name, weight in [*named, *self.leaves.items()] if weight.ndim > 1]

    def confirm(self, stepping: set[int]) -> None:
        """A leaf counts once an optimizer steps it. Others may be FSDP2's copies, whose memory comes and goes."""
        for name in [name for name, leaf in self.candidates.items() if id(leaf) in stepping]:
            self.leaves[name] = self.candidates.pop(name)

    def find_beside(self, link: Link, given: list[tuple[str, Tensor]]) -> None:
        """In a first call: by name, among the experts' siblings. `given` are the weights that are compared anyway."""
        layers = {layer.module(): layer.number for layer in link.layers.values() if layer.module is not None}
        own = {id(weight) for experts in layers if experts is not None for weight in experts.parameters()}
        if any(id(weight) not in own for _, weight in given):
            return
        self.missing = set(layers.values())
        for caller in _callers():
            for parent in caller.modules():
                children = dict(parent.named_children())
                numbers = self.missing.intersection(map(layers.get, children.values()))
                if numbers and (name := next((name for name in _NAMES if name in children), None)):
                    self.modules[f"{name} {len(self.modules) + 1}" if self.modules else name] = children[name]
                    self.missing -= numbers

    def find_behind(self, layer: Layer | None, x: Tensor, weights: Tensor) -> None:
        """In a layer's first training call: the leaves that the routing depends on, and the tokens do not."""
        if layer is None or layer.number not in self.missing or weights.grad_fn is None:
            return
        self.missing.remove(layer.number)
        seen: set[Any] = set()
        list(_leaves(x, seen))
        for leaf in (leaf for leaf in _leaves(weights, seen) if leaf is not x):
            number = len(self.candidates) + len(self.leaves) + 1
            self.candidates[f"routing weight {number}, of shape {list(leaf.shape)},"] = leaf


def _callers() -> list[nn.Module]:
    """The modules whose methods are running, the outermost first."""
    found, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(caller := frame.f_locals.get("self"), nn.Module):
            found.append(caller)
    return list(dict.fromkeys(reversed(found)))


def _leaves(tensor: Tensor, seen: set[Any]) -> Iterator[Tensor]:
    """Those of its autograd graph, without passing the nodes that have been `seen`."""
    nodes: list[Any] = [tensor.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
