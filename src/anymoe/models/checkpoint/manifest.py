"""Decides from the files' headers what becomes of each weight, and finds every fault that they can show."""

import copy
from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from anymoe.formats.codes import FORMATS
from anymoe.models.checkpoint.assemble import Assembly, expert_number
from anymoe.models.checkpoint.files import Weight
from anymoe.models.checkpoint.fit import Destination, Destinations
from anymoe.models.interface import projections
from anymoe.models.patch import find_experts

HIDDEN = "read_by_anymoe"


class Manifest:
    """Who reads what. Its errors are worded to follow the checkpoint's name.

    Attributes:
        assemblies: what we read, by name in the model: all experts, and the quantized `nn.Linear`s.
        decoded: the other quantized weights, by name in the model. transformers loads them, and asks for their values.
        renamed: what transformers is to see in place of some keys of the files.
        shapes: of all that transformers loads.
    """

    def __init__(self, model: Any, weights: list[Weight], conversions: list[Any], quantize: str | None) -> None:
        self.assemblies: dict[str, Assembly] = {}
        self.decoded: dict[str, list[tuple[Weight, Destination]]] = {}
        self.renamed: dict[str, str] = {}
        find = Destinations(model, conversions, ours=True)
        self._model, self._state = model, find.state

        for name, module in find_experts(model).items():
            transposed = getattr(module, "is_transposed", True)  # Llama 4 has no such flag
            for key in (f"{name}.{attribute}" for attribute in projections(module)):
                self.assemblies[key] = Assembly(key, module, self._state[key], transposed)

        others = defaultdict(list)
        for weight in weights:
            destination = find(weight.name)
            if destination.target in self.assemblies:
                self._add_experts(weight, destination)
            elif destination.target in self._state:
                others[destination.target].append((weight, destination))
            elif weight.quantized:  # of a layer that the model leaves out, such as DeepSeek's for drafting tokens
                self._show(weight)
        for target, group in others.items():
            if self._state[target].is_floating_point() and any(weight.quantized for weight, _ in group):
                self._add_other(target, group)
        for assembly in self.assemblies.values():
            assembly.check_complete()
            assembly.format = _format(assembly, quantize)
        self.shapes = {key: tensor.shape for key, tensor in self._state.items() if key not in self.assemblies}

    def decode(self, target: str) -> dict[str, Tensor]:
        """The values that transformers would have for `target`, and any split from it, were they not quantized."""
        group = self.decoded[target]
        if not (converter := copy.deepcopy(group[0][1].converter)):
            return {target: group[0][0].decode()}
        for weight, destination in group:
            converter.add_tensor(target, weight.name, destination.pattern, weight.decode)
        return converter.convert(target, model=self._model, config=self._model.config)

    def _add_experts(self, weight: Weight, destination: Destination) -> None:
        target, converter, pattern = destination
        expert = None
        if pattern and ("*" in pattern or r"\d" in pattern):
            expert, names = expert_number(weight.name), converter.target_patterns
            # ERNIE numbers its text experts and its vision experts as one list.
            count = self.assemblies[target].shape[0]
            which = min(expert // count, len(names) - 1)
            target, expert = target.replace(names[0], names[which]), expert - which * count
        part = converter.source_patterns.index(pattern) if converter else 0
        self.assemblies[target].add(weight, converter, part, expert)
        self._hide(weight)

    def _add_other(self, target: str, group: list[tuple[Weight, Destination]]) -> None:
        module, (weight, destination) = self._model.get_submodule(target.rpartition(".")[0]), group[0]
        tied = self._model.all_tied_weights_keys
        is_linear = type(module) is nn.Linear and target.endswith(".weight")
        if is_linear and not destination.converter and target not in (*tied, *tied.values()):
            self.assemblies[target] = Assembly(target, module, self._state[target])
            self.assemblies[target].add(weight, None, 0, None)
            return self._hide(weight)
        self.decoded[target] = group
        for weight, destination in group:
            weight.check(weight.shape if destination.converter else self._state[target].shape)
            self._show(weight)

    def _hide(self, weight: Weight) -> None:
        self.renamed |= {entry.key: HIDDEN for entry in weight.entries.values()}

    def _show(self, weight: Weight) -> None:
        """transformers sees the codes under the weight's own name, and no scales."""
        self._hide(weight)
        if codes := weight.entries.get(weight.scheme.codes if weight.scheme and weight.quantized else ""):
            self.renamed[codes.key] = weight.name


def _format(assembly: Assembly, quantize: str | None) -> str | None:
    """A stack has one format, so it is decoded if its maker has left only some of its experts unquantized."""
    weights = [weight for weight, _ in assembly.sources.values()]
    if not quantize:
        return weights[0].scheme.format if weights[0].scheme and all(w.quantized for w in weights) else None
    multiple, width = FORMATS[quantize].multiple, assembly.shape[2]
    if width % multiple:
        raise ValueError(f"has rows of {width} in {assembly.name}, but {quantize} needs a multiple of {multiple}")
    return quantize
