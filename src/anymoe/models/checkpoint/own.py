"""anymoe's own layout, for what no maker's holds exactly: a `Packed`'s buffers under their keys in the state dict."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anymoe.formats import Packed
from anymoe.models.checkpoint.schemes import Scheme
from anymoe.models.checkpoint.weight import DTYPES, Entry, Storage, Weight

OWN = "anymoe"
# It has no "quant_method". transformers passes over one that it does not know, and draws the experts at random.
OWN_CONFIG = {OWN: 1, "note": "Only anymoe.load opens this folder. `anymoe export` converts it for other tools."}
_BUFFERS = ("codes", "scales", "global_scales", "zeros")
_DTYPES = {"U8": torch.uint8} | DTYPES


def own_tensors(name: str, packed: Packed) -> dict[str, Tensor]:
    """`name` is a stack's, or a linear layer's weight's."""
    prefix = f"{name.removesuffix('.weight')}.packed" if name.endswith(".weight") else name
    return packed.state_dict(prefix=f"{prefix}.")


def gather_own(entries: dict[str, Entry], scheme: Scheme) -> list[Weight]:
    """From the tensors by key."""
    weights: dict[str, Weight] = {}
    for key, entry in entries.items():
        stem, _, leaf = key.rpartition(".")
        if leaf in _BUFFERS and stem.endswith((".packed", "_proj")):
            name = f"{stem.removesuffix('.packed')}.weight" if stem.endswith(".packed") else stem
            weights.setdefault(name, _OwnWeight(name, scheme)).entries[f".{leaf}"] = entry
        else:
            weights.setdefault(key, Weight(key, scheme)).entries[""] = entry
    return list(weights.values())


class _OwnWeight(Weight):
    """Every tensor is bytes or floats [E,N,...]. With the weight's shape in the model, they tell its format."""

    codes_suffix = ".codes"
    _found: tuple[tuple[int, ...], Storage] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._found[0] if self._found else self.codes.shape

    @property
    def storage(self) -> Storage:
        assert self._found
        return self._found[1]

    def check(self, shape: Sequence[int]) -> None:
        E, N, K = (1, *shape)[-3:]
        scales, narrow = self._entry(".scales"), self.codes.shape[-1:] != (K,)
        if ".global_scales" in self.entries:
            storage = Storage("nvfp4")
        elif scales.dtype == "U8":
            storage = Storage("mxfp4" if narrow else "mxfp8")
        elif narrow:
            group = next((group for group in (64, 128) if scales.shape[-1:] == (K / group,)), 32)
            storage = Storage("int4", group, _DTYPES.get(scales.dtype, torch.bfloat16), ".zeros" in self.entries)
        else:
            storage = Storage("fp8_block")
        needed = storage.blank(E, N, K).state_dict(prefix=".")
        for suffix, blank in needed.items():
            self._entry(suffix).expect([name for name in _DTYPES if _DTYPES[name] == blank.dtype], tuple(blank.shape))
        for suffix in self.entries.keys() - needed.keys():
            raise ValueError(f"has {self.entries[suffix].key}, for which {storage.format} weights have no place")
        self._found = tuple(shape), storage

    def _read(self, expert: int | None) -> Packed:
        buffers = {suffix[1:]: entry.read(expert or 0)[None] for suffix, entry in self.entries.items()}
        return Packed(self.storage.format, **buffers)
