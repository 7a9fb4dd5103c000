"""Builds one stack of a model from the matrices that a checkpoint holds, however its family has laid them out."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anymoe.formats import Packed, pack
from anymoe.models.checkpoint.weight import Storage, Weight, dense

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.\w+\.weight$)")  # the expert's, in "layers.3.experts.7.w1.weight"
# transformers' conversions that we know to move whole rows, with the dimensions that they do it along.
_KNOWN = {
    "MergeModulelist": {"dim": 0},
    "Concatenate": {"dim": 1},
    "Interleave": {"dim": 1},
    "Transpose": {"dim0": 1, "dim1": 2},
    "ErnieFuseAndSplitTextVisionExperts": {"stack_dim": 0, "concat_dim": 1},
}


class _Matrix(NamedTuple):
    weight: Weight
    expert: int | None  # which of the weight's matrices, if it is a stack


@dataclass
class Assembly:
    """A stack of experts or, with E=1, the weight of an `nn.Linear`."""

    name: str
    module: nn.Module
    blank: Tensor  # the model's own parameter, on the meta device
    transposed: bool = False  # whether that is [E,K,N]
    storage: Storage | None = None  # None leaves it in the model's dtype
    parts: int = 1  # gate and up may be stored apart
    order: Tensor | None = None  # the stored row for each of the model's, if they differ
    sources: dict[tuple[int, int], _Matrix] = field(default_factory=dict)  # by expert and part

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def format(self) -> str | None:
        return self.storage.format if self.storage else None

    @property
    def shape(self) -> tuple[int, int, int]:
        E, rows, columns = self.blank.shape if self.blank.ndim == 3 else (1, *self.blank.shape)
        return (E, columns, rows) if self.transposed else (E, rows, columns)

    def add(self, weight: Weight, converter: Any, part: int, expert: int | None) -> None:
        """Take a weight that `converter` would bring here: one expert's matrix, or with no `expert` all of theirs."""
        operations = converter.operations if converter else []
        self.parts = len(converter.source_patterns) if converter else 1
        E, N, K = self.shape
        shape = (N // self.parts, K) if expert is not None or self.blank.ndim == 2 else (E, N // self.parts, K)
        # One expert's matrix is as `nn.Linear` has it, and so are gpt-oss's blocks. A stack is as the model has it.
        weight.flipped = self.transposed and expert is None and "_blocks" not in weight.entries
        for operation in operations:
            kind = type(operation).__name__
            if kind not in _KNOWN or not _KNOWN[kind].items() <= vars(operation).items():
                raise ValueError(f"has {weight.name} in a layout that anymoe cannot read by parts: {operation}")
            if kind == "Transpose" and not (operation.check_dims and weight.shape == self.blank.shape):
                weight.flipped = not weight.flipped
            if kind == "Interleave":
                self.order = operation.convert({"": torch.arange(N, device="cpu")[None]}, [""], [""])[""][0]
        weight.check(shape)
        for place in range(E) if expert is None else [expert]:
            if place >= E or (place, part) in self.sources:
                raise ValueError(f"has {weight.name}, for which the {E} experts of {self.name} have no place")
            self.sources[place, part] = _Matrix(weight, place if len(shape) == 3 else None)

    def check_complete(self, others: Iterable[int] = ()) -> None:
        """`others` are experts that the files hold, but that were not added."""
        count = self.shape[0]
        for expert in sorted(set(range(count)) - {expert % count for expert in others}):
            for part in range(self.parts):
                if (expert, part) not in self.sources:
                    like = next((weight.name for (_, p), (weight, _) in self.sources.items() if p == part), None)
                    whole = f"the {('gate', 'up')[part]} half of {self.name}" if self.parts == 2 else self.name
                    raise ValueError(f"lacks weights: {_NUMBER.sub(str(expert), like) if like else whole}")

    def empty(self, count: int | None = None, device: torch.device | str = "meta") -> Tensor | Packed:
        """Room for `count` experts, or all, as the module will hold them. A `Packed` is filled through its buffers."""
        E, N, K = self.shape
        if self.storage:
            return self.storage.blank(count or E, N, K).to_empty(device=device)
        return self.blank.new_empty(count or E, *self.blank.shape[1:], device=device)

    def read(self, experts: slice, device: torch.device) -> Tensor | Packed:
        """Reads these experts and no others. Beside the result, memory holds one matrix."""
        chosen, height = range(self.shape[0])[experts], self.shape[1] // self.parts
        out = self.empty(len(chosen), device)
        targets = list(out.buffers()) if isinstance(out, Packed) else [out.mT if self.transposed else out]
        for place, expert in enumerate(chosen):
            for part in range(self.parts):
                for target, value in zip(targets, self._matrix(*self.sources[expert, part], device), strict=True):
                    target[place, part * height : (part + 1) * height] = value[0]
            if self.order is not None:
                for target in targets:
                    target[place] = target[place, self.order]
        return out

    def _matrix(self, weight: Weight, index: int | None, device: torch.device) -> list[Tensor]:
        matrix = weight.read(index)
        if not self.format:
            return [dense(matrix, self.blank.dtype)]
        if not isinstance(matrix, Packed):
            try:
                matrix = pack(matrix.to(device), self.format)
            except ValueError as error:
                raise ValueError(f"{weight.name} in {weight.codes.path} cannot be quantized: {error}") from error
        return list(matrix.buffers())


def expert_number(name: str) -> int:
    if not (number := _NUMBER.search(name)):
        raise ValueError(f"has {name}, which names no expert")
    return int(number[0])
