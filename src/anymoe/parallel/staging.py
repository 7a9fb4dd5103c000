"""Replaces the model in a folder wholly or not at all.

The files are written to a folder of their own, and the weights are then moved in under names that are free. Until the
index that lists them replaces the old one, the folder opens as the old model. If the config or another file changes
too, `switch` replaces them all at once.
"""

import contextlib
import filecmp
import json
import re
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from safetensors import safe_open

from anymoe.parallel.switching import CONFIG, STAGE, files_in, move_all, settle, switch, sync

_PICKLES_INDEX = "pytorch_model.bin.index.json"  # of accelerate's `safe_serialization=False`


@contextlib.contextmanager
def staged(folder: Path, variant: str | None = None, outdated: Sequence[str] = ()) -> Iterator[Path]:
    """A folder to write a model to, whose files then replace those in `folder` and those that match `outdated`."""
    stage, new = folder / STAGE, not folder.exists()
    settle(folder)  # after a save that was killed
    stage.mkdir(parents=True)
    try:
        yield stage
        _move_in(stage, folder, "" if variant is None else f".{variant}", outdated)
    finally:
        settle(folder)
        if new and not any(folder.iterdir()):
            folder.rmdir()


def _move_in(stage: Path, folder: Path, variant: str, outdated: Sequence[str]) -> None:
    pickled = (stage / _PICKLES_INDEX).exists()
    stem, suffix = ("pytorch_model", "bin") if pickled else (f"model{variant}", "safetensors")
    index = stage / (_PICKLES_INDEX if pickled else f"model.safetensors.index{variant}.json")
    pattern = rf"{re.escape(stem)}((-[0-9a-f]{{8}})?-\d{{5}}-of-\d{{5}})?\.{suffix}"
    old = [path for path in folder.iterdir() if re.fullmatch(pattern, path.name)]
    files = sorted(stage.glob(f"*.{suffix}"))
    lone = f"{stem}.{suffix}"  # which loaders prefer to an index
    gone = {path.relative_to(folder) for name in outdated for path in folder.glob(name) if path.is_file()}
    if files in ([], [stage / lone]):
        sync(stage)
        return _commit(stage, folder, {Path(lone)}, gone)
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
    sync(folder, files=False)
    _commit(stage, folder, {Path(index.name), Path(lone)}, gone | {Path(lone), Path("hf_quant_config.json")})
    for path in old:
        path.unlink(missing_ok=True)


def _commit(stage: Path, folder: Path, weights: set[Path], gone: set[Path]) -> None:
    """Moves in what is left in the stage, and removes `gone`. One rename or removal of `weights` changes the model."""
    new = files_in(stage)
    gone = {name for name in gone - new if (folder / name).exists()}
    same = {n for n in new - weights if (folder / n).is_file() and filecmp.cmp(stage / n, folder / n, shallow=False)}
    if (folder / CONFIG).exists() and (new | gone) - same - weights:
        return switch(folder, gone)
    move_all(stage, folder, new - same - {Path(CONFIG)})
    for name in gone:
        (folder / name).unlink()
    move_all(stage, folder, (new - same) & {Path(CONFIG)})  # without which nothing loads


def _keys_in(path: Path) -> list[str]:
    if path.suffix == ".bin":
        weight_map = json.loads(path.with_name(_PICKLES_INDEX).read_text())["weight_map"]
        return [key for key, name in weight_map.items() if name == path.name]
    with safe_open(path, "pt") as opened:
        return opened.keys()
