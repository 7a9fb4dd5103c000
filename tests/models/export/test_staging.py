"""A kill at any change that a save makes to a folder leaves the whole old model or the whole new one."""

import itertools
import os
import re
import shutil
import signal
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import anymoe
from anymoe.parallel.staging import staged

CHANGES = ("rename", "replace", "link", "symlink", "unlink", "rmdir")
TEMPLATE = "additional_chat_templates/tools.jinja"


@pytest.fixture
def saved(tiny, tmp_path):
    def saved(value, size):
        """Every weight, the config and each other file hold the value."""
        model, folder = tiny("mixtral", rms_norm_eps=float(value)), tmp_path / str(value)
        for weight in model.parameters():
            torch.nn.init.constant_(weight, value)
        model.generation_config.max_length = value
        model.save_pretrained(folder, max_shard_size=size)
        (folder / TEMPLATE).parent.mkdir()
        for name in (TEMPLATE, f"only{value}.jinja"):
            (folder / name).write_text(str(value))
        return folder

    return saved


def value_in(folder, load=anymoe.load):
    model, texts = load(folder), [folder / TEMPLATE, *filter(os.path.exists, folder.glob("*.jinja"))]
    weights = torch.cat([weight.flatten() for weight in model.parameters()]).unique().tolist()
    settings = model.config.rms_norm_eps, model.generation_config.max_length
    [value] = {*weights, *settings, *(int(text.read_text()) for text in texts)}
    assert len(texts) == 2
    return value


def killed(source, folder, change, refused):
    """Whether the save came as far as that change, at which its process is killed."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0

    def dying(function, counts=itertools.count()):  # noqa: B008 (all changes share the count)
        return lambda *a, **k: os.kill(os.getpid(), signal.SIGKILL) if next(counts) == change else function(*a, **k)

    try:
        patches = {name: dying(getattr(os, name)) for name in CHANGES}
        mock.patch.multiple(os, **patches | dict.fromkeys(refused, mock.Mock(side_effect=PermissionError))).start()
        with staged(folder, outdated=["*.jinja"]) as stage:
            shutil.copytree(source, stage, dirs_exist_ok=True)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("old", "new", "refused"),
    [("1GB", "30KB", []), ("30KB", "1GB", ["link", "symlink"])],
)
def test_a_kill_at_each_change(saved, tmp_path, old, new, refused):
    old, new, seen = saved(1, old), saved(2, new), []
    for change in itertools.count():
        if not killed(new, folder := shutil.copytree(old, tmp_path / f"at{change}"), change, refused):
            break
        if refused and not (folder / "config.json").exists():
            with pytest.raises(FileNotFoundError, match="cut short") as raised:
                anymoe.load(folder)
            mended = shutil.copytree(folder, tmp_path / f"mended{change}")
            shutil.copytree(re.search("files of (.*) into", str(raised.value))[1], mended, dirs_exist_ok=True)
            seen.append(value_in(mended))
        else:
            seen.append(value_in(folder, AutoModelForCausalLM.from_pretrained))
        with pytest.raises(OSError, match="No space"), staged(folder):
            raise OSError("No space")
        assert value_in(folder) == seen[-1]
        assert not [path for path in folder.rglob("*") if path.is_symlink() or path.name.startswith(".")]
    assert (seen[0], seen[-1], value_in(folder)) == (1, 2, 2)
    assert seen == sorted(seen)
