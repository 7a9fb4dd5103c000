"""Decides from the files' headers what becomes of each weight, and finds every fault that they can show."""

import copy
from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from anymoe.formats.codes import FORMATS
from anymoe.models.checkpoint.assemble import Assembly, expert_number
from anymoe.models.checkpoint.fit import Destination, Destinations, gptq_biases
from anymoe.models.checkpoint.sample import EXPERTS, Sample
from anymoe.models.checkpoint.weight import Storage, Weight
from anymoe.models.interface import projections, transposed
from anymoe.models.patch import find_experts

HIDDEN = "read_by_anymoe"


class Manifest:
    """Who reads what. Its errors are worded to follow the checkpoint's name.

    Attributes:
        assemblies: what we read, by name in the model: all experts, and the quantized `nn.Linear`s.
        decoded: the other quantized weights, by name in the model. transformers loads them, and asks for their values.
        renamed: what transformers is to see in place of some keys of the files.
        spare_biases: those that the model has no place for, beside weights that it has.
        shapes: of all that transformers loads.
    """

    def __init__(
        self,
        model: Any,
        weights: list[Weight],
        conversions: list[Any],
        quantize: str | None,
        sample: Sample | None = None,
    ) -> None:
        """With `sample`, the weights are that sample's, and serve only to find faults."""
        self.assemblies: dict[str, Assembly] = {}
        self.decoded: dict[str, list[tuple[Weight, Destination]]] = {}
        self.renamed: dict[str, str] = {}
        find = Destinations(model, conversions, by_parts=True)
        self._model, self._state = model, find.state

        for name, module in find_experts(model).items():
            for key in (f"{name}.{attribute}" for attribute in projections(module)):
                self.assemblies[key] = Assembly(key, module, self._state[key], transposed(module))

        others = defaultdict(list)
        for weight in weights:
            destination = find(weight.name)
            if destination.target in self.assemblies:
                self._add_experts(weight, destination)
            elif destination.target in self._state:
                others[destination.target].append((weight, destination))
            elif weight.quantized:  # of a layer that the model leaves out, such as DeepSeek's for drafting tokens
                self._show(weight)
        used = {weight.name for assembly in self.assemblies.values() for weight, _ in assembly.sources.values()}
        used |= {weight.name for group in others.values() for weight, _ in group}
        spare = (bias for bias in gptq_biases(weights) if bias.name not in used)
        self.spare_biases = [bias for bias in spare if bias.name.removesuffix("bias") + "weight" in used]
        for bias in self.spare_biases:
            self._hide(bias)
        for target, group in others.items():
            if self._state[target].is_floating_point() and any(weight.quantized for weight, _ in group):
                self._add_other(target, group)
        for assembly in self.assemblies.values():
            layers = {weight.name.partition(EXPERTS)[0] for weight, _ in assembly.sources.values()} if sample else ()
            assembly.check_complete(n for layer in layers if sample for n in sample.others.get(layer, ()))
            assembly.storage = _storage(assembly, None if weights[0].scheme else quantize)
        if quantize and weights[0].scheme:
            self._check_already(quantize)
        self.shapes = {key: tensor.shape for key, tensor in self._state.items() if key not in self.assemblies}

    def check_biases(self) -> None:
        for entry in (bias.codes for bias in self.spare_biases):
            if entry.read().any():
                raise ValueError(f"{entry.key} in {entry.path} is not zero, but the model's layer has no bias")

    def decode(self, target: str) -> dict[str, Tensor]:
        """The values that transformers would have for `target`, and any split from it, were they not quantized."""
        group = self.decoded[target]
        if not (converter := copy.deepcopy(group[0][1].converter)):
            return {target: group[0][0].decode()}
        for weight, destination in group:
            converter.add_tensor(target, weight.name, destination.pattern, weight.decode)
        return converter.convert(target, model=self._model, config=self._model.config)

    def _check_already(self, quantize: str) -> None:
        """Weights are never quantized twice. The experts count, or else all that stays packed."""
        packed = [assembly for assembly in self.assemblies.values() if assembly.format]
        formats = {str(a.format) for a in packed if a.blank.ndim == 3} or {str(a.format) for a in packed}
        if formats != {quantize}:
            held = f"in {' and '.join(sorted(formats))}" if formats else "quantized, by its config"
            raise ValueError(f"is already {held}, so quantize={quantize!r} must be left out")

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
        if codes := weight.entries.get(weight.codes_suffix):
            self.renamed[codes.key] = weight.name


def _storage(assembly: Assembly, quantize: str | None) -> Storage | None:
    """A stack has one format, so it is decoded if its maker has not treated all its matrices alike."""
    if not quantize:
        stored = {weight.storage for weight, _ in assembly.sources.values()}
        return stored.pop() if len(stored) == 1 else None
    multiple, width = FORMATS[quantize].multiple, assembly.shape[2]
    if width % multiple:
        raise ValueError(f"has rows of {width} in {assembly.name}, but {quantize} needs a multiple of {multiple}")
    return Storage(quantize)
