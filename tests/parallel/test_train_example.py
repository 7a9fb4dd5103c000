import contextlib
import io
import re
import runpy
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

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

    ranks.run(2, train, text=windows, steps=7, checkpoints=folder, recompute=True, accumulate=2)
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


@pytest.mark.exhaustive
def test_overlap_machines_and_uneven_shares_change_no_loss(tmp_path):
    (text := tmp_path / "text").write_text(TEXT, encoding="utf-8")
    options = {"text": text, "batch": 12, "balance": "global"}
    expected = ranks.run(2, train, **options, steps=3)[0]
    options |= {"checkpoints": tmp_path / "runs", "overlap": 2}
    ranks.run(4, train, **options, steps=2, ranks_per_machine=2, recompute=True)
    assert ranks.run(3, train, **options, steps=3, expert_ranks=3)[0] == {3: pytest.approx(expected[3], abs=1e-4)}


def printed(**options):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        train(**options)
    return output.getvalue()


@pytest.mark.exhaustive
def test_the_log_depends_neither_on_the_ranks_nor_on_the_padding_and_noise_resumes(tmp_path):
    (text := tmp_path / "text").write_text(TEXT, encoding="utf-8")
    options = {"text": text, "steps": 2, "batch": 8, "accumulate": 2, "balance": "global", "cosine": 8}
    two, four = (ranks.run(world, printed, **options, validate_every=world // 2)[0] for world in (2, 4))
    (low, high), *_ = re.findall(r"experts' load ([\d.]+)-([\d.]+)", two)
    assert float(low) < 1 < float(high)
    numbers = (
        [float(n) for n in re.findall(r"\d\.\d+", re.sub("step 1: validation.*", "", log))] for log in (two, four)
    )
    assert next(numbers) == pytest.approx(next(numbers), abs=2e-3)

    options |= {"noise": 0.5, "capacity_factor": 0.5, "checkpoints": tmp_path / "runs"}
    unbroken = ranks.run(2, printed, **options | {"checkpoints": None})[0]
    ranks.run(2, train, **options | {"steps": 1})
    assert ranks.run(2, printed, **options)[0] == unbroken.split("\n", 1)[1]
    # With more sequences to a pass, more of it is padding.
    assert ranks.run(2, validated, 2)[0] == pytest.approx(ranks.run(2, validated, 6)[0], abs=1e-5)


def validated(sequences):
    script = runpy.run_path(str(SCRIPT))
    model = script["Model"](32, 1, False, capacity_factor=0.5)
    script["distribute"](model, torch.device("cpu"), 2)
    return script["validate"](model, torch.tensor(list(TEXT.encode()[:70])), sequences, 16)


def refuse(folder):
    train(text=folder / "good", layers=2, steps=1, checkpoints=folder / "deeper")
    for name, options, message in [
        ("short", {}, "has 3 bytes"),
        ("binary", {}, "must be UTF-8"),
        ("short", {"batch": 3}, "--batch is 3, but must be a multiple of 2"),
        ("good", {"checkpoints": folder / "deeper"}, "another --width, --cosine or number of --layers"),
        ("good", {"checkpoints": folder / "short" / "runs"}, "must be a folder that can be written to"),
    ]:
        with pytest.raises(typer.BadParameter, match=message):
            train(text=folder / name, **options)


def test_bad_input_is_refused(tmp_path):
    (tmp_path / "good").write_text(TEXT, encoding="utf-8")
    (tmp_path / "short").write_text("fox")
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    ranks.run(2, refuse, tmp_path)


def damage(folder):
    train(text=folder / "text", steps=2, save_every=1, checkpoints=folder)
    latest = folder / "step-000002"
    for name, spoil, message in [
        ("__1_0.distcp", lambda data: data[:-1], r"step-000002/__1_0\.distcp is missing or cut short"),
        (".metadata", lambda data: data[:100], r"step-000002/\.metadata is damaged"),
        (".metadata", lambda data: b"", r"step-000002/\.metadata is damaged"),
        ("__0_0.distcp", lambda data: bytes(len(data)), "step-000002 cannot be read"),
    ]:
        whole = (latest / name).read_bytes()
        overwrite(latest / name, spoil(whole))
        with pytest.raises(typer.BadParameter, match=message):
            train(text=folder / "text", steps=3, checkpoints=folder)
        overwrite(latest / name, whole)

    def diverge(optimizer, closure=None, usual=torch.optim.AdamW.step):
        usual(optimizer)
        if dist.get_rank() == 1 and optimizer.param_groups[0]["lr"]:  # PyTorch makes the state by a step of size 0
            optimizer.param_groups[0]["params"][-1].data.to_local()[0] = torch.nan

    with (
        mock.patch.object(torch.optim.AdamW, "step", diverge),
        pytest.raises(FloatingPointError, match=r"head\.1\.weight"),
    ):
        train(text=folder / "text", steps=3, checkpoints=folder)
    assert not (folder / "step-000003").exists()


def overwrite(path, data):
    dist.barrier()
    if dist.get_rank() == 0:
        path.write_bytes(data)
    dist.barrier()


def test_a_damaged_checkpoint_is_named_and_a_diverged_model_is_not_saved(tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    ranks.run(2, damage, tmp_path)


def die_saving(folder, victim):
    """The system kills the victim when it has written 10,000 bytes of its part."""
    import resource

    train(text=folder / "text", steps=1, checkpoints=folder)
    if dist.get_rank() == victim:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    with pytest.raises(RuntimeError):  # gloo's, for the lost rank
        train(text=folder / "text", steps=2, checkpoints=folder)


@pytest.mark.exhaustive
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_killed_during_a_save_costs_only_that_save(tmp_path, victim):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    ranks.run(2, die_saving, tmp_path, victim, dies=[victim])
    assert (tmp_path / "step-000002" / f"__{victim}_0.distcp").stat().st_size == 10_000
    unbroken = ranks.run(2, train, text=tmp_path / "text", steps=3)[0]
    assert list(ranks.run(2, train, text=tmp_path / "text", steps=2, checkpoints=tmp_path)[0]) == [2]
    resumed = ranks.run(2, train, text=tmp_path / "text", steps=3, checkpoints=tmp_path)[0]
    assert resumed == {3: pytest.approx(unbroken[3], abs=1e-5)}
