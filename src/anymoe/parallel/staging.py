"""Replaces the model in a folder wholly or not at all.

The files are written to a folder of their own and then moved in under names that are free. Until the index that lists
them replaces the old one, the folder opens as the old model.
"""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from safetensors import safe_open

STAGE = ".unfinished"
_PICKLES_INDEX = "pytorch_model.bin.index.json"  # of accelerate's `safe_serialization=False`


@contextlib.contextmanager
def staged(folder: Path, variant: str | None = None) -> Iterator[Path]:
    """A folder to write a model to, whose files then replace those in `folder`."""
    stage, new = folder / STAGE, not folder.exists()
    shutil.rmtree(stage, ignore_errors=True)  # of a save that was killed
    stage.mkdir(parents=True)
    try:
        yield stage
        _move_in(stage, folder, "" if variant is None else f".{variant}")
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        if new and not any(folder.iterdir()):
            folder.rmdir()


def _move_in(stage: Path, folder: Path, variant: str) -> None:
    pickled = (stage / _PICKLES_INDEX).exists()
    stem, suffix = ("pytorch_model", "bin") if pickled else (f"model{variant}", "safetensors")
    index = stage / (_PICKLES_INDEX if pickled else f"model.safetensors.index{variant}.json")
    pattern = rf"{re.escape(stem)}((-[0-9a-f]{{8}})?-\d{{5}}-of-\d{{5}})?\.{suffix}"
    old = sorted(
        (path for path in folder.iterdir() if re.fullmatch(pattern, path.name)), key=lambda path: len(path.name)
    )
    files = sorted(stage.glob(f"*.{suffix}"))
    if files in ([], [stage / f"{stem}.{suffix}"]):  # that replaces another at once, and prevails over an index
        sync(stage)
        for path in list(stage.iterdir()):
            path.replace(folder / path.name)
        return
    names = [f"{stem}-{number:05}-of-{len(files):05}.{suffix}" for number in range(1, len(files) + 1)]
    if any((folder / name).exists() for name in names):
        tagged = f"{stem}-{uuid.uuid4().hex[:8]}"
        names = [name.replace(stem, tagged, 1) for name in names]

    weight_map: dict[str, str] = {}
    size = sum(path.stat().st_size for path in files)
    for path, name in zip(files, names, strict=True):
        weight_map |= dict.fromkeys(_keys_in(path), name)
    index.write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2, sort_keys=True))
    sync(stage)

    for path, name in zip(files, names, strict=True):
        path.replace(folder / name)
    for path in sorted(stage.iterdir(), key=lambda path: path == index):
        path.replace(folder / path.name)
    for path in [*old, folder / "hf_quant_config.json"]:  # first a lone file, which loaders prefer to an index
        path.unlink(missing_ok=True)


def _keys_in(path: Path) -> list[str]:
    if path.suffix == ".bin":
        weight_map = json.loads(path.with_name(_PICKLES_INDEX).read_text())["weight_map"]
        return [key for key, name in weight_map.items() if name == path.name]
    with safe_open(path, "pt") as opened:
        return opened.keys()


def sync(path: Path, files: bool = True) -> None:
    """Writes a file to the disk, or a folder's names and, with `files`, all that it holds."""
    for one in [*(path.rglob("*") if files else ()), path]:
        descriptor = os.open(one, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not one.is_dir():  # which some file systems cannot do for a folder
                raise
        finally:
            os.close(descriptor)
