"""`anymoe doctor --report`, and its parts."""

import functools
import getpass
import importlib
import json
import os
import socket
import time

import pytest
import torch
from typer.testing import CliRunner

from anymoe.bench.baseline import on_plain_path, pytorch_call
from anymoe.bench.measure import forward_and_backward, worst_row
from anymoe.bench.operators import time_operator
from anymoe.catalog.operators import OPERATORS
from anymoe.cli import app
from anymoe.doctor import survey
from anymoe.doctor.anonymous import anonymous
from anymoe.doctor.workers import Failure, Worker, run_jobs, stop_all
from anymoe.ops import plain
from anymoe.shapes import Shape

SHAPE = Shape(64, 32, 4, 2)
FAULTY = """
import getpass, os, socket
from anymoe.doctor.survey import _examine

def examine(name, device):
    if name == "route":
        raise RuntimeError(f"libcuda of {getpass.getuser()} on {socket.gethostname()} is not in {__file__}")
    return _examine(name, device)

def searches(device):
    return {"gemm": ([(1,), (2,), (3,), (4,)], [None])}

def tile(function, field, tile, *rest):
    if tile == (2,):
        os._exit(7)
    return [1 / tile[0]] if function == "time_tile" else "not applicable: too large" if tile == (3,) else "ok"
"""


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.exhaustive
def test_an_error_and_a_crash_lose_only_their_own_results(monkeypatch, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("examine", "searches", "tile"):
        monkeypatch.setattr(survey, f"_{name}", getattr(importlib.import_module("faulty"), name))
    monkeypatch.setattr(survey, "OPERATORS", {name: OPERATORS[name] for name in ("route", "rms_norm")})
    done = doctor("--report", tmp_path / "gpu.json", "--jobs", 1)
    text = (tmp_path / "gpu.json").read_text()
    report = json.loads(text)
    assert (done.exit_code, report["ok"]) == (1, False)
    [tested], times = report["self_test"].values(), report["survey"]["times"]
    assert tested == {"route": "failed: RuntimeError: libcuda of <user> on <host> is not in <path>", "rms_norm": "ok"}
    assert "TRITON_LIBCUDA_PATH" in text
    assert "ms" not in times["route"]
    assert min(times["rms_norm"]["ms"], times["rms_norm"]["pytorch_ms"]) > 0
    assert report["survey"]["tiles"]["gemm"] == [
        {"tile": [1], "result": "ok", "ms": [1]},
        {"tile": [2], "result": "failed: its process died with status 7"},
        {"tile": [3], "result": "not applicable: too large"},
        {"tile": [4], "result": "ok", "ms": [0.25]},
    ]
    assert done.stdout.index("(4,)") < done.stdout.index("1.000  present")
    assert "fault: the gemm tile (2,) failed" in done.stdout


def test_a_report_that_runs_out_of_time_says_what_it_lacks(monkeypatch, tmp_path):
    monkeypatch.setattr(survey, "QUICK", survey.Effort(0, 0, 1, 1))
    done = doctor("--report", tmp_path / "gpu.json", "--quick", "--jobs", 1)
    [tested] = json.loads((tmp_path / "gpu.json").read_text())["self_test"].values()
    assert tested == dict.fromkeys(OPERATORS, "not run")
    assert f"0 of {len(OPERATORS)} operators ok" in done.stdout
    assert "tests and timings were not run" in done.stdout
    assert "not every operator was tested" in done.stdout


@pytest.mark.exhaustive
def test_a_job_that_hangs_is_ended():
    workers, sleep = [Worker(int)], functools.partial(time.sleep, 1000)
    try:
        assert dict(run_jobs({"hangs": sleep}, workers, patience=0.1)) == {
            "hangs": Failure("it did not end within 0.1 s")
        }
        assert dict(run_jobs({"hangs": sleep, "next": int}, workers, 1000, deadline=time.monotonic() + 0.1)) == {}
        jobs = {"first": os.getpid, "raises": functools.partial(int, "x"), "last": os.getpid}
        first, raises, last = dict(run_jobs(jobs, workers, 1000)).values()
    finally:
        stop_all(workers)
    assert raises.cause.startswith("ValueError")
    assert len({first, last, os.getpid()}) == 3


def test_bad_options(monkeypatch, tmp_path):
    assert "need it" in doctor("--quick").stderr
    done = doctor("--report", tmp_path / "absent" / "gpu.json")
    assert (done.exit_code, done.stderr.count("No such file")) == (2, 1)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "without torchrun" in doctor("--report", tmp_path / "gpu.json").stderr


def test_messages_name_nobody(monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ada Lovelace")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "box7.lab.example")
    message = "ada@box7: BOX7.lab.example torchinductor_ada\n/home/Ada Lovelace/x.py '/mnt/My Disk/y' ../z adapter"
    assert anonymous(message) == "<user>@<host>: <host> torchinductor_<user> <path> <path> <path> adapter"
    assert anonymous("x " * 1000 + "the cause").endswith(" x the cause")


@pytest.mark.parametrize("name", ["experts_biased", "experts_int4_zeros", "linear_nvfp4", "add_rms_norm"])
def test_pytorchs_calls_compute_the_same(name):
    call, results = OPERATORS[name].build(SHAPE, 16, torch.bfloat16, "cpu"), []
    for each in (call, pytorch_call(call)):
        torch.manual_seed(0)
        results.append(forward_and_backward(each)())
    assert all(worst_row(*pair) < 0.03 for pair in zip(*results, strict=True))


def test_an_operator_that_pytorch_lacks_is_timed_beside_the_plain_path(device, monkeypatch):
    assert (
        time_operator("quantize_rows" if device.type == "cpu" else "route", SHAPE, 2, 4, device)["pytorch"] == "plain"
    )
    work, calls = forward_and_backward(OPERATORS["grouped_mm"].build(SHAPE, 2, torch.bfloat16, device)), []
    right = plain.ragged_reduction
    work()
    monkeypatch.setattr(plain, "ragged_reduction", lambda *a, **k: calls.append(a) or right(*a, **k))
    on_plain_path(work)()
    assert len(calls) == 1


@pytest.mark.exhaustive
@pytest.mark.kernels
def test_a_neighbouring_tile_is_launched_compared_and_timed(device, monkeypatch):
    from anymoe.bench import tiles
    from anymoe.kernels.decode import few_tokens

    present, other, *rest = tiles.candidates("few_rows")
    assert all(sum(a != b for a, b in zip(present, tile, strict=True)) == 1 for tile in (other, *rest))
    problems, launched, right = [("experts_prefill", SHAPE, 2)], [], few_tokens.launch

    def launch(*arguments, **options):
        launched.append([number for number in arguments if type(number) is int])
        right(*arguments, **options)

    monkeypatch.setattr(few_tokens, "launch", launch)
    assert tiles.try_tile("few_rows", other, problems, device) == "ok"
    assert launched[0] != launched[-2]  # the first product, with each tile
    assert tiles.time_tile("few_rows", other, problems, 4, device)[0] > 0
    monkeypatch.setattr(tiles, "worst_row", lambda *pair: torch.nan)
    with pytest.raises(ArithmeticError, match="differ"):
        tiles.try_tile("few_rows", other, problems, device)
