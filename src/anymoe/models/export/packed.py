"""Chooses how `save_pretrained` stores a packed model: in a maker's layout if one holds it exactly, else in ours."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from anymoe.formats import Packed
from anymoe.models.checkpoint.own import OWN_CONFIG, own_tensors
from anymoe.models.export.gather import Unit, packed_modules, units
from anymoe.models.export.layout import Layout, each_expert
from anymoe.models.export.schemes import Scheme, State
from anymoe.nn.adapters import has_adapters
from anymoe.parallel.sharded import sharded_modules


class PackedLayout:
    """All ranks make it together.

    Attributes:
        obstacle: why no maker's layout holds the model, if none does.
    """

    def __init__(self, model: Any, original: bool) -> None:
        """`original` is whether the family's names may be used. Without them there is only our layout."""
        self._model, self._schemes = model, dict[str, Scheme]()
        self.obstacle = None if original else "transformers cannot give its weights the family's names"
        if original:
            counts = {name: sharding.experts for name, (_, sharding) in sharded_modules(model).items()}
            self.family = Layout(model, counts)
            self.obstacle = "it holds adapters" if has_adapters(model) else self._choose()

    def states(self, wholes: Iterable[Unit]) -> Iterator[State]:
        for unit in wholes:
            for key, weight in unit.items():
                if not isinstance(weight, Packed):
                    yield {key: weight} if self.obstacle else self.family.plain({key: weight})
                elif self.obstacle:
                    yield own_tensors(key, weight)
                elif key in self.family.stacks:
                    yield from self.family.experts(key, each_expert(weight), self._schemes[key])
                else:
                    yield self.family.linear(key, weight, self._schemes[key])

    def quantization_config(self, plain: State) -> dict[str, Any] | None:
        """Once all states are taken. `plain` has the shapes of the model's other weights."""
        if self.obstacle:
            return OWN_CONFIG
        self.family.plain(plain)
        return self.family.quantization_config()

    def _choose(self) -> str | None:
        """FP8 may fit two schemes. Engines fuse neighbouring layers, so all take the one that fits the most."""
        modules, options = packed_modules(self._model).values(), dict[str, list[Scheme]]()
        for key, module in self.family.stacks.items():
            if module in modules and not isinstance(getattr(module, key.rpartition(".")[2]), Packed):
                return f"{key} is not packed, and the other stack of its experts is"
        for unit in units(self._model):
            if isinstance(common := self._common(unit), str):
                return common
            options |= dict.fromkeys(unit, common)
        counts = Counter(scheme for common in options.values() for scheme in common)
        self._schemes = {key: max(common, key=counts.__getitem__) for key, common in options.items()}
        return None

    def _common(self, unit: Unit) -> list[Scheme] | str:
        common: list[Scheme] | None = None
        for key, weight in unit.items():
            if isinstance(weight, Packed):
                if not (schemes := self.family.schemes(key, weight)):
                    return f"no maker's layout holds the {weight.format} of {key} exactly"
                if not (common := [scheme for scheme in schemes if common is None or scheme in common]):
                    return f"{key} is packed in another way than the other stack of its experts"
        return common or []
