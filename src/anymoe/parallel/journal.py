"""Replaces a set of files that has no index, as accelerate's saved state, wholly or not at all.

The new files are written to a subfolder, and count from the one rename that calls it complete. They are then linked
into the folder itself, whose other files stay. Until that is done, `readable` leads to the subfolder.
"""

import os
import shutil
from pathlib import Path

from anymoe.parallel.optimizers import remove_other_shares
from anymoe.parallel.switching import STAGE, sync

COMPLETE, _REMOVED = ".complete", ".removed"
_NEEDED = ("model.safetensors", "pytorch_model.bin", "optimizer.bin")  # a loader fails while these are missing


def readable(folder: Path) -> Path:
    return folder / COMPLETE if (folder / COMPLETE).is_dir() else folder


def begin(folder: Path) -> None:
    """Removes an old stage, after finishing a save that was cut short when it was complete."""
    if (folder / COMPLETE).is_dir():
        _move_in(folder)
    if (folder / STAGE).exists():
        shutil.rmtree(folder / STAGE)


def commit(folder: Path, subfolder: Path | None = None) -> None:
    """The stage's files become the folder's own, or those of a new subfolder."""
    sync(folder / STAGE)
    (folder / STAGE).rename(subfolder or folder / COMPLETE)
    sync(folder, files=False)
    if subfolder is None:
        _move_in(folder)


def discard(path: Path) -> None:
    """Removes a tree, no part of which is ever left under its name."""
    shutil.rmtree(removed := path.with_name(_REMOVED), ignore_errors=True)  # of a removal that was cut short
    shutil.rmtree(path.rename(removed))


def _move_in(folder: Path) -> None:
    """The folder never holds old and new files that load together, even for a loader that knows nothing of this."""
    source = folder / COMPLETE
    names = [path.relative_to(source) for path in source.rglob("*") if path.is_file()]
    names.sort(key=lambda name: str(name) in _NEEDED)
    for name in reversed(names):
        (folder / name).unlink(missing_ok=True)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(source / name, folder / name)
        except OSError:  # some file systems have no links
            shutil.copyfile(source / name, folder / name)
            sync(folder / name)
    sync(folder, files=False)
    remove_other_shares(folder, {name.parts[0] for name in names})
    discard(source)
