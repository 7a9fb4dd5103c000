"""Stops at the first file that takes a checkpoint far past the tensors that its model could use."""

import math
import re
from typing import Any

from anymoe.limits import FIELDS, HEADER_BYTES, INDEX, PER_TENSOR, PER_WEIGHT, SPARE_TENSORS, TENSORS
from anymoe.models.interface import projections
from anymoe.models.patch import find_experts

_NUMBER = re.compile(r"experts\.(?:\w+_proj\.)?\d+\.")


class Room:
    """What is left for the next file. With `cut`, the files hold layers that the model lacks: it is no measure."""

    def __init__(self, model: Any, cut: bool) -> None:
        weights = math.inf if cut else len(model.state_dict())
        matrices = sum(3 * getattr(part, projections(part)[1]).shape[0] for part in find_experts(model).values())
        self._most_kinds = SPARE_TENSORS + PER_WEIGHT * weights  # where a tensor of every expert counts as one
        self._most = min(self._most_kinds + PER_WEIGHT * matrices, TENSORS)
        self._kinds: set[str] = set()
        self._tensors = self._bytes = 0

    @property
    def index(self) -> tuple[int, int]:
        """The most bytes and values in an index."""
        return INDEX[0], min(INDEX[1], FIELDS + int(self._most))

    def take_header(self, path: str, size: int) -> None:
        """Before it is parsed."""
        self._bytes += size
        if self._bytes > (most := HEADER_BYTES + PER_TENSOR * self._most):
            raise OSError(f"{path} brings the headers to {self._bytes:,} bytes, but this model needs at most {most:,}")

    def take_tensors(self, path: str, keys: list[str]) -> None:
        self._tensors += len(keys)
        if self._tensors <= self._most:
            self._kinds.update(_NUMBER.sub("experts.", "\n".join(keys)).split("\n"))
        for count, most in ((self._tensors, self._most), (len(self._kinds), self._most_kinds)):
            if count > most:
                raise OSError(
                    f"{path} brings the tensors to {count:,}, but the model of config.json has use for at most {most:,}"
                )
