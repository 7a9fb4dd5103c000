"""`anymoe check`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import triton
from typer.testing import CliRunner

from anymoe import check
from anymoe.cli import app

HERE = Path(__file__).parent


def command(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)])


def test_a_clean_function():
    result = command(f"{HERE}/subjects.py:small", "-t", "RTX 5090")
    assert result.exit_code == 0
    assert all(words in result.stdout for words in (f"Triton {triton.__version__}", "sm_120", "compiles and fits"))
    assert "noise" not in result.output


def test_an_error_in_a_file_with_an_awkward_name(tmp_path):
    file = tmp_path / "[red] é.py"
    file.write_text((HERE / "subjects.py").read_text())
    result = command(f"{file}:huge", "-t", "gfx90a", "-t", "gfx942")
    assert result.exit_code == 1
    assert f"error [overflow] in fill on gfx90a, gfx942\n  {file}:" in result.stdout
    assert "8,388,607 * 4,096 = 34,359,734,272" in result.stdout


@pytest.mark.exhaustive
def test_overflow_alone_with_a_given_value():
    lines = (HERE / "subjects.py").read_text().splitlines()
    [line] = [number for number, text in enumerate(lines, 1) if ".int().item()" in text]
    subject, value = f"{HERE}/subjects.py:overflowing_configs", f"check/subjects.py:{line}={2**20}"
    result = command(subject, "-t", "h100", "--overflow-only", "--value", value, "--json")
    report = json.loads(result.stdout)
    assert [(x["kind"], x["value"]) for x in report["findings"]] == [("overflow", (2**20 - 1) * 4096)]
    assert [(x["overflow"], x["registers"]) for x in report["kernels"]] == [("overflow", None)] * 3 + [("safe", None)]
    assert result.exit_code == 1


def test_a_missing_function():
    result = command(f"{HERE}/subjects.py:absent", "-t", "sm_90")
    assert result.exit_code == 2
    assert "has no function 'absent'" in result.stdout


def test_a_kernel_in_place_of_its_launcher():
    result = command(f"{HERE}/subjects.py:fill", "-t", "sm_90")
    assert result.exit_code == 2
    assert "fill is a kernel, but must be a function that takes a device" in result.stdout


def with_a_new_operator(device):
    import functools

    import torch

    from anymoe.catalog.operators import OPERATORS, Operator
    from anymoe.cli.check import launch_operators
    from anymoe.shapes import PRESETS

    route = OPERATORS["route"]
    OPERATORS.clear()
    OPERATORS["anywhere"] = Operator("anywhere", lambda *_: functools.partial(torch.empty, 0))
    OPERATORS["new"] = Operator("new", route.build, lambda target: None if target.fp8 else "it needs FP8")
    launch_operators(PRESETS["mixtral"], 64, "float16", device)


@pytest.mark.exhaustive
def test_an_operator_joins_by_the_table_and_may_refuse_a_target():
    report = check.run(with_a_new_operator, ["sm_86", "sm_89"])
    assert report.ok
    assert [(kernel.target, kernel.name, kernel.not_applicable) for kernel in report.kernels] == [
        ("sm_86", "new", "it needs FP8"),
        ("sm_89", "route_kernel", None),
        ("sm_89", "route_backward_kernel", None),
    ]
    assert "n/a" in str(report)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--target", "[sm_1]"], "unknown target '[sm_1]'; the known ones are sm_80 (a100"),
        (["--model", "nobody"], "the presets are deepseek-v3"),
        (["--tokens", "0"], "--tokens"),
        (["--model", "mixtral", "x.py:f"], "do not apply to x.py:f"),
        (["--value", "x.py:3=many"], "must be FILE.py:LINE=N"),
        (["x.py:f"], "x.py is not a file"),
    ],
)
def test_bad_input_exits_with_2(arguments, words):
    result = command(*arguments)
    assert result.exit_code == 2
    assert words in result.stderr


def test_bad_input_is_refused_before_pytorch_is_imported():
    code = (
        "from anymoe.cli import app; import sys; app(['check', '-t', 'x'], standalone_mode=False); print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "anymoe.check" in modules
    assert not {"torch", "triton", "transformers"} & set(modules)
