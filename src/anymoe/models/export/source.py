"""A checkpoint as an export reads it: checked as `load` checks it, and then one layer at a time."""

import copy
import os
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from anymoe.models.checkpoint.assemble import Assembly
from anymoe.models.checkpoint.config import build_empty
from anymoe.models.checkpoint.fit import Destination, Destinations
from anymoe.models.checkpoint.folder import Folder
from anymoe.models.checkpoint.judge import Judge
from anymoe.models.checkpoint.manifest import Manifest
from anymoe.models.checkpoint.weight import DTYPES, Weight
from anymoe.models.export.schemes import State
from anymoe.models.lora.folder import CONFIG, base_of
from anymoe.models.private import get_model_conversion_mapping

_LAYER = re.compile(r".*?\.\d+\.")


def find_base(name: str) -> tuple[Folder, str | None]:
    """The model's folder, and the folder of PEFT's that `name` is, if it is one."""
    folder = Folder(os.path.expanduser(name), {})
    if folder.read(CONFIG) is None:
        return folder, None
    if folder.find("config.json"):
        raise ValueError(f"{name} holds a model and {CONFIG}, but to merge them they need a folder each")
    return base_of(folder, {}), name


class Source:
    """What the config tells. `open` then fetches the weights' files.

    Attributes:
        layers: the model's keys, by layer. Weights outside the layers are each on their own, unless they are tied.
        stacks: those of experts that are read one expert at a time.
        left_out: the stored weights that the model has no place for.
    """

    def __init__(self, folder: Folder, trusted: bool) -> None:
        self.folder, self._trusted = folder, trusted
        self._judge = Judge(folder, folder.hub_arguments | {"trust_remote_code": trusted, "use_safetensors": True})
        self.model = self._judge.empty.float()
        self.model.name_or_path = folder.source

    def empty(self) -> Any:
        """A new model on the meta device."""
        model = build_empty(self.folder.name("config.json"), self._judge.config, self._trusted)[1]
        model.name_or_path = self.folder.source
        return model.float()

    def open(self, by_parts: bool) -> None:
        """`by_parts` demands that the experts can be read one at a time, which a few families' layouts rule out."""
        model, source, judge = self.model, self.folder.source, self._judge
        by_parts = by_parts or judge.scheme is not None
        judge.check_before_download(by_parts)
        if not (weights := judge.check_files(by_parts=True)):
            raise FileNotFoundError(f"{source} has no model.safetensors or index of such files, but must have one")
        self.adapters = {key: (w.codes.file, w.name) for key, w in judge.adapters_among(weights).items()}
        known, conversions = {name for _, name in self.adapters.values()}, get_model_conversion_mapping(model)
        self.stacks: dict[str, Assembly] = {}
        try:
            manifest = Manifest(model, weights, conversions, None)
        except ValueError as error:
            if by_parts:
                raise ValueError(f"{source} {error}") from None
            judge.check_files(by_parts=False)  # then the stacks are weights like any other
        else:
            manifest.check_biases()
            known |= {bias.name for bias in manifest.spare_biases}
            self.stacks = {key: stack for key, stack in manifest.assemblies.items() if stack.blank.ndim == 3}

        find = Destinations(model, conversions, by_parts=True)
        self._groups: dict[str, list[tuple[Weight, Destination]]] = defaultdict(list)
        self.left_out: list[str] = []
        for weight in sorted(weights, key=lambda weight: (len(weight.name), weight.name)):  # 9 before 10
            if (destination := find(weight.name)).target in find.state:
                self._groups[destination.target].append((weight, destination))
            elif weight.name not in known and weight.name.endswith(("weight", "_proj")):
                self.left_out.append(weight.name)

        self.tied: dict[str, str] = dict(model.all_tied_weights_keys)
        self.layers: dict[str, list[str]] = defaultdict(list)
        for key in find.state:
            self.layers[layer[0] if (layer := _LAYER.match(name := self.tied.get(key, key))) else name].append(key)
        self._shapes = {key: tensor.shape for key, tensor in find.state.items()}
        stored = [DTYPES.get(weight.codes.dtype) for weight in weights if not weight.quantized and weight.shape[1:]]
        named = (part.dtype for part in (judge.config, judge.config.get_text_config(decoder=True)))
        dtypes: list[Any] = [*named, *stored, torch.bfloat16]
        self.dtype: torch.dtype = next(dtype for dtype in dtypes if dtype in DTYPES.values())

    def size(self, keys: list[str]) -> int:
        """How many weights these hold."""
        return sum(self._shapes[key].numel() for key in keys)

    def read(self, keys: list[str]) -> State:
        """All of a layer but its stacks. Quantized weights come in the model's dtype, and the others as stored."""
        state: State = {}
        for key in keys:
            if key not in self.stacks and (group := self._groups.get(key)):
                state |= self._converted(key, group)
        for copied, original in self.tied.items():  # either name may be the stored one
            if found := [state[key] for key in (original, copied) if key in state]:
                state.setdefault(original, found[0])
                state.setdefault(copied, found[0])
        return state

    def _converted(self, target: str, group: list[tuple[Weight, Destination]]) -> State:
        def value(weight: Weight) -> Tensor:
            floating = weight.quantized and weight.storage is not None
            return weight.decode().to(self.dtype) if floating else weight.codes.read()

        if not (converter := copy.deepcopy(group[0][1].converter)):
            return {target: value(group[-1][0])}
        for weight, destination in group:
            converter.add_tensor(target, weight.name, destination.pattern, value(weight))
        values = converter.convert(target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in values.items()}
