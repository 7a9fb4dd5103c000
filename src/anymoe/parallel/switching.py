"""Replaces several files of a model's folder by one rename, so that no loader ever finds old and new ones together.

Each file becomes a symbolic link through `.switching/now`, which leads to hard links of the old files. That one link is
then turned to the new files, and these take the places of their links.

Where the file system lacks either kind of link, the config is moved out first and in last. In between nothing loads.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

STAGE, SWITCH, CONFIG = ".unfinished", ".switching", "config.json"


def switch(folder: Path, gone: set[Path]) -> None:
    """The stage's files replace the folder's, and those in `gone` go. After a kill, `settle` keeps one of the sets."""
    stage, root = folder / STAGE, folder / SWITCH
    names = files_in(stage) | gone
    old = {name for name in names if (folder / name).is_file()}
    (root / "old").mkdir(parents=True)
    try:
        for name in old:
            os.link((folder / name).resolve(), _placed(root / "old" / name))
        (root / "now").symlink_to("old")
    except OSError:
        shutil.rmtree(root / "old")
        for name in sorted(old, key=lambda name: name != Path(CONFIG)):
            (folder / name).replace(_placed(root / "old" / name))
        stage.rename(root / "now")
    else:
        stage.rename(root / "new")
        sync(root)
        for name in names:
            _point(root, folder / name, Path(*[".."] * (len(name.parts) - 1), SWITCH, "now", name))
        sync(folder, files=False)
        _point(root, root / "now", Path("new"))
    sync(root, files=False)
    settle(folder)


def remainder(folder: Path) -> Path | None:
    """Where those files of the folder's model are that a killed switch has left outside it."""
    return next((side for name in ("now", "old") if (side := folder / SWITCH / name).is_dir()), None)


def settle(folder: Path) -> None:
    """Leaves plain files and no stage. A file that was written after a killed switch stays."""
    shutil.rmtree(folder / STAGE, ignore_errors=True)
    if not (folder / SWITCH).exists():
        return
    ours = {name for side in ("old", "new") for name in files_in(folder / SWITCH / side) if _is_ours(folder / name)}
    if side := remainder(folder):
        move_all(side, folder, [name for name in files_in(side) if name in ours or not os.path.lexists(folder / name)])
    for name in ours:
        if _is_ours(folder / name):  # only the other set has it
            (folder / name).unlink()
    sync(folder, files=False)
    shutil.rmtree((folder / SWITCH).rename(folder / STAGE))  # no part of it may be left under its name


def files_in(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()}


def move_all(source: Path, folder: Path, names: Iterable[Path]) -> None:
    for name in sorted(names, key=lambda name: name == Path(CONFIG)):
        (source / name).replace(_placed(folder / name))


def _placed(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _point(root: Path, link: Path, target: Path) -> None:
    (root / "link").symlink_to(target)
    (root / "link").replace(_placed(link))


def _is_ours(path: Path) -> bool:
    return path.is_symlink() and SWITCH in path.readlink().parts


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
