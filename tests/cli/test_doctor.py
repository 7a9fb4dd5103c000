import json
import os
import socket
import types

import pytest
import torch
import torch.distributed as dist
from typer.testing import CliRunner

import ranks
from anymoe.catalog.operators import OPERATORS
from anymoe.cli import app
from anymoe.doctor import machine, self_test
from anymoe.doctor.report import Report
from anymoe.ops import plain


def run(*arguments):
    result = CliRunner().invoke(app, ["doctor", *arguments], catch_exceptions=False)
    return result.exit_code, result.stdout


def only(monkeypatch, *names):
    monkeypatch.setattr(self_test, "OPERATORS", {name: OPERATORS[name] for name in names})


def test_a_sound_machine_passes_with_every_operator_tested():
    code, text = run("--json")
    report = json.loads(text)
    assert (code, report["ok"], report["distributed"]) == (0, True, None), text
    assert report["versions"]["torch"] == torch.__version__
    assert len(report["gpus"]) == len(report["peer_access"]) == torch.cuda.device_count()
    assert [list(results) for results in report["self_test"].values()] == [list(OPERATORS)] * max(
        1, len(report["gpus"])
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="it breaks the PyTorch path")
@pytest.mark.parametrize("spoilt", [0.0, torch.nan])
def test_one_wrong_row_in_a_gradient_is_a_fault(monkeypatch, spoilt):
    def broken(*arguments, right=plain.ragged_reduction, **keywords):
        result = right(*arguments, **keywords)
        if result.dtype == torch.bfloat16:
            result[result.float().norm(dim=(1, 2)).argmax(), 3] = spoilt
        return result

    only(monkeypatch, "rms_norm", "grouped_mm")
    monkeypatch.setattr(plain, "ragged_reduction", broken)
    code, text = run()
    assert code == 1
    assert "1 of 2 operators ok" in text
    assert "fault: grouped_mm on cpu failed: ArithmeticError: a row differs by" in text


def test_a_known_error_gets_its_remedy(monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(self_test, "examine_operator", fail)
    code, text = run()
    assert code == 1
    assert "CUDA 12.8" in text


def test_the_interpreter_is_a_fault(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    code, text = run()
    assert code == 1
    assert "fault: TRITON_INTERPRET is 1" in text


def test_gpus_their_targets_and_peer_access(monkeypatch):
    def properties(index):
        name, major, minor = [("RTX 5090", 12, 0), ("Next", 13, 0), ("T4", 7, 5)][index]
        return types.SimpleNamespace(name=name, major=major, minor=minor, total_memory=32 * 2**30)

    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda i, j: (i, j) == (0, 1))
    machine.add_gpus(report := Report())
    assert report.peer_access == [[True, True, False], [False, True, False], [False, False, True]]
    assert not report.ok
    for line in (
        "0: RTX 5090, sm_120, 32 GiB",
        "0    -    yes  no",
        "warning: GPU 1 is sm_130",
        "fault: GPU 2 is sm_75",
    ):
        assert line in str(report)
    assert "warning: some GPUs have no peer access" in str(report)


def test_a_gpu_that_pytorch_cannot_use_and_an_old_package(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(machine.shutil, "which", lambda name: name == "nvidia-smi")
    monkeypatch.setattr(machine, "_installed", lambda name: "5.9.0.dev0")
    machine.add_gpus(report := Report())
    machine.add_versions(report)
    assert [(finding.severity, finding.problem) for finding in report.findings] == [
        ("warning", "nvidia-smi is installed, but this PyTorch is built for the CPU alone"),
        ("fault", "transformers is 5.9.0.dev0, but must be 5.27 or later"),
    ]


def as_under_torchrun(port, damage):
    rank, world = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    self_test.OPERATORS = {"rms_norm": OPERATORS["rms_norm"]}
    if damage and rank == 1:
        right, self_test._TOLERANCE = dist.all_reduce, 0
        dist.all_reduce = lambda tensor, *rest, **keywords: (right(tensor, *rest, **keywords), tensor[-1:].add_(1))
    return run("--mib", "1", "--timeout", "30", *["--json"] * (not damage))


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("world", [3, pytest.param(1, marks=pytest.mark.gpu)])
def test_ranks_report_their_transport_and_bandwidths_once(port, world):
    (code, text), *others = ranks.run(world, as_under_torchrun, port, False, fresh=True)
    assert code == 0, text
    assert others == [(0, "")] * (world - 1)
    job = json.loads(text)["distributed"]
    assert (job["ranks"], job["backend"]) == (world, "nccl" if world == 1 else "gloo")
    assert job["transport"] == ("peer" if torch.cuda.is_available() else "collective"), job["reason"]
    assert list(job["gb_per_s"]) == ["all-to-all", "all-reduce", "all-gather", "reduce-scatter", "exchange"]
    assert min(job["gb_per_s"].values()) > 0
    assert "not an interconnect" in job["note"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="new ranks are slow to start on a GPU")
def test_one_ranks_faults_fail_every_rank(port):
    (code, text), other = ranks.run(2, as_under_torchrun, port, True, fresh=True)
    assert (code, other) == (1, (1, ""))
    assert "fault: all-reduce over gloo failed: ArithmeticError: rank 1 got a wrong result" in text
    assert "fault: on rank 1, rms_norm on " in text
