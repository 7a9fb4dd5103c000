import contextlib
import io
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import typer

import ranks

SCRIPT = Path(__file__).parents[2] / "examples" / "train.py"
SMALL = {"width": 32, "layers": 1, "context": 16, "batch": 4}
TEXT = "Æsop's fox saw the grapes,\nand found them sour.\n" * 8


def train(**options):
    return runpy.run_path(str(SCRIPT))["train"](**SMALL | options)


def alone(arguments):
    """What `python examples/train.py` prints. A forked process is seconds quicker to start than a new one."""
    dist.destroy_process_group()
    sys.argv[1:] = arguments
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(SCRIPT), run_name="__main__")
    return output.getvalue()


def test_a_run_resumes_on_any_number_of_ranks_and_goes_on_as_if_unbroken(tmp_path):
    clean, windows, folder = tmp_path / "clean.txt", tmp_path / "my book.txt", tmp_path / "my runs"
    clean.write_text(TEXT, encoding="utf-8")
    windows.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    unbroken = ranks.run(2, train, text=clean, steps=12)[0]
    assert unbroken[12] < unbroken[1] - 0.2

    ranks.run(2, train, text=windows, steps=7, checkpoints=folder, recompute=True)
    (folder / "step-000009").mkdir()  # a save that was cut short
    shutil.copytree(folder / "step-000007", folder / "step-000007-copy2")
    resumed = ranks.run(4, train, text=windows, steps=10, checkpoints=folder, expert_ranks=2)[0]
    assert list(resumed) == [8, 10]
    assert resumed[10] == pytest.approx(unbroken[10], abs=1e-4)

    options = SMALL | {"text": windows, "steps": 12, "checkpoints": folder}
    (output,) = ranks.run(1, alone, [f"--{name}={value}" for name, value in options.items()], fresh=True, timeout=300)
    losses = dict(re.findall(r"step (\d+): loss ([\d.]+)", output))
    assert list(losses) == ["11", "12"], output
    assert float(losses["12"]) == pytest.approx(unbroken[12], abs=0.05 if torch.cuda.is_available() else 2e-4)


def refuse(folder):
    train(text=folder / "good", layers=2, steps=1, checkpoints=folder / "deeper")
    for name, options, message in [
        ("short", {}, "has 3 bytes"),
        ("binary", {}, "must be UTF-8"),
        ("short", {"batch": 3}, "--batch is 3, but must be a multiple of 2"),
        ("good", {"checkpoints": folder / "deeper"}, "another --width or number of --layers"),
        ("good", {"checkpoints": folder / "short" / "runs"}, "must be a folder that can be written to"),
    ]:
        with pytest.raises(typer.BadParameter, match=message):
            train(text=folder / name, **options)


def test_bad_input_is_refused(tmp_path):
    (tmp_path / "good").write_text(TEXT, encoding="utf-8")
    (tmp_path / "short").write_text("fox")
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    ranks.run(2, refuse, tmp_path)
