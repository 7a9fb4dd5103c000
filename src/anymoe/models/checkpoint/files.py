"""Lists the tensors of a checkpoint's files from their headers, and gathers those of each weight."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch

from anymoe.limits import header_size, open_safetensors, without_gc
from anymoe.models.checkpoint.layouts import QWEIGHT_SUFFIXES, SUFFIXES, identify
from anymoe.models.checkpoint.own import OWN, gather_own
from anymoe.models.checkpoint.room import Room
from anymoe.models.checkpoint.schemes import Scheme
from anymoe.models.checkpoint.weight import Entry, Weight

# A stack's name has no ".weight", so modelopt puts "_weight" before its suffixes.
_PARTS = re.compile(rf"(.*?(?:weight|_proj))(?:_weight)?({'|'.join(SUFFIXES)})")
_NUMBER_LAST = re.compile(r"\.experts\.(\w+_proj)\.(\d+)\.")  # as some of modelopt's exports have it


def _open(path: str, room: Room | None) -> Iterator[Entry]:
    """The room is taken at once, and the slower work on each tensor is left for later."""
    if not path.endswith(".safetensors"):
        return _list_pickled(path)
    if room:
        room.take_header(path, header_size(path))
    keys = (file := open_safetensors(path)).keys()
    if room:
        room.take_tensors(path, keys)
    headers = zip(keys, map(file.get_slice, keys), strict=True)
    return (Entry(key, header.get_dtype(), tuple(header.get_shape()), path, file) for key, header in headers)


def _list_pickled(path: str) -> Iterator[Entry]:
    try:  # only the shapes: transformers reads a pickle's values
        tensors = torch.load(path, map_location="meta", weights_only=True)
        yield from (Entry(key, "", tuple(tensor.shape), path, None) for key, tensor in tensors.items())
    except Exception as error:
        raise OSError(f"{path} is damaged, or holds more than tensors: {error}") from error


@without_gc()
def list_weights(paths: Iterable[str], scheme: Scheme | None) -> list[Weight]:
    return gather_weights(list_entries(paths), scheme)


def list_entries(
    paths: Iterable[str], index: Callable[[str], str | None] = lambda key: None, room: Room | None = None
) -> dict[str, Entry]:
    """Everything in the files by key, from their headers alone. The files stay open while the entries live.

    Of a tensor that is in several files, the last counts, as it does for transformers. `index` must agree.
    """
    entries: dict[str, Entry] = {}
    repeated: dict[str, str] = {}
    for listed in [_open(path, room) for path in paths]:
        own = {entry.key: entry for entry in listed}
        repeated |= {key: own[key].path for key in sorted(entries.keys() & own.keys())}
        entries |= own
    for key, path in repeated.items():
        if index(key) not in (None, path):
            raise OSError(f"{path} holds a second {key}, but the index says that it is in {index(key)}")
    return entries


def gather_weights(entries: dict[str, Entry], scheme: Scheme | None) -> list[Weight]:
    """From the tensors by key."""
    if not scheme:
        return [Weight(key, None, {"": entry}) for key, entry in entries.items()]
    if scheme.method == OWN:
        return gather_own(entries, scheme)
    parts: dict[str, dict[str, Entry]] = defaultdict(dict)
    for key, entry in entries.items():
        name, suffix = _split(key, scheme, entries)
        name = _NUMBER_LAST.sub(r".experts.\2.\1.", name) if "_proj." in name else name
        if (other := parts[name].setdefault(suffix, entry)) is not entry:
            raise OSError(f"{entry.path} holds {key}, but {other.key} stands for the same tensor")
    return [identify(name, scheme, tensors) for name, tensors in parts.items()]


def _split(key: str, scheme: Scheme, entries: dict[str, Entry]) -> tuple[str, str]:
    """The name of the tensor's weight, and what its key adds."""
    if key.endswith(SUFFIXES) and (part := _PARTS.fullmatch(key)):
        return part[1], part[2]
    stem, _, leaf = key.rpartition(".")
    # Some families have parameters that are called "scale", but none beside codes.
    beside_codes = leaf == "scale" and (codes := entries.get(f"{stem}.weight")) and codes.narrow
    if beside_codes or (scheme.has_qweights and f".{leaf}" in QWEIGHT_SUFFIXES):
        return f"{stem}.weight", f".{leaf}"
    return key, ""
