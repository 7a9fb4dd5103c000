"""`anymoe.check.run`, from a function to its report."""

import functools
import linecache
import os
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from anymoe import check

HERE = Path(__file__).parent
SUBJECTS = HERE / "subjects.py"


def about(report, kernel=None, target=None):
    return [x for x in report.findings if kernel in (None, x.kernel) and target in (None, x.target)]


def kinds(findings):
    return sorted((finding.severity, finding.kind) for finding in findings)


def line_of(words):
    [line] = [number for number, text in enumerate(SUBJECTS.read_text().splitlines(), 1) if words in text]
    return f"subjects.py:{line}"


@pytest.fixture(scope="module")
def assorted():
    values = {line_of("given: 2**19 + 1"): 2**19 + 1, line_of("given: [3, 2**19]"): [3, 2**19], "jects.py:1": 1}
    return check.run(f"{SUBJECTS}:assorted", "rtx4090", values=values)


@pytest.mark.parametrize(
    "name",
    [
        "in_custom_op",
        "in_backward",
        "in_triton_op",
        "in_registered_op",
        "warmed_up",
        "after_a_read",
        "sized_by_given_values",
    ],
)
def test_launches_are_reached(assorted, name):
    assert {kernel.overflow for kernel in assorted.kernels if kernel.name == name} == {"safe"}
    assert about(assorted, name) == []


@pytest.mark.parametrize(
    ("name", "severity", "kind", "words"),
    [
        ("some_fit", "warning", "shared-memory", "1 of 2 configs"),
        ("none_fits", "error", "shared-memory", "fits with num_stages=3"),
        ("picky", "warning", "compile", "too [bold]wide"),
        ("narrow_parameter", "error", "argument", "`count` is 2,147,483,648"),
        ("in_tuple", "error", "overflow", "1,048,575 * 4,096"),
        ("tall_grid", "error", "grid", "65,536 programs, of 65,535"),
        ("foreign_option", "error", "compile", "waves_per_eu"),
        ("odd_range", "error", "compile", "power of 2"),
        ("bad_assembly", "error", "compile", "'no'"),
        ("spills", "warning", "spill", "B a thread"),
        ("sized_by_data", "warning", "unknown", "host reads"),
        ("sized_by_a_given_value", "error", "overflow", "524,288 * 4,096"),
        ("by_device", "error", "overflow", "1,048,575 * 4,096"),
    ],
)
def test_findings(assorted, name, severity, kind, words):
    [finding] = about(assorted, name)
    assert (finding.severity, finding.kind, finding.target) == (severity, kind, "sm_89")
    assert finding.file == str(SUBJECTS)
    assert words in finding.message
    assert words in str(assorted)


def test_too_many_threads_is_an_error(assorted):
    assert [finding.severity for finding in about(assorted, "many_warps")] == ["error"]


def test_a_host_read_is_reported_at_its_line(assorted):
    [finding, unused] = [x for x in assorted.findings if x.kind == "host-read"]
    assert f"--value {line_of('count.item()')}=N" in finding.message
    assert (unused.file, unused.line) == ("jects.py", 1)
    assert "count.item()" in linecache.getline(finding.file, finding.line)
    assert assorted.exit_code == 1


def test_a_32_bit_product_on_the_pointer_path_alone():
    report = check.run(f"{SUBJECTS}:two_load_paths", ["sm_90", "mi300x"])
    assert [(kernel.target, kernel.overflow) for kernel in report.kernels] == [
        ("sm_90", "safe"),
        ("gfx942", "overflow"),
    ]
    [finding] = report.findings
    assert finding.value == 127 * 4096 * 5120
    assert "group * N * K" in linecache.getline(finding.file, finding.line)


@pytest.mark.exhaustive
def test_an_fp8_gemm_that_needs_too_much_shared_memory():
    report = check.run(f"{SUBJECTS}:fp8_gemm", "sm_120")
    [finding] = [x for x in report.findings if x.severity == "error"]
    assert (finding.kind, finding.value, finding.limit) == ("shared-memory", 147_456, 101_376)
    assert "fits with num_stages=3, which needs 98,304 B" in finding.message


@pytest.mark.exhaustive
def test_an_accumulator_that_needs_too_much_tensor_memory():
    [finding] = [x for x in check.run(f"{SUBJECTS}:wide_accumulator", "b200").findings if x.severity == "error"]
    assert (finding.kind, finding.value, finding.limit) == ("tensor-memory", 1024, 512)


@pytest.mark.exhaustive
def test_fp8_by_target_and_strict():
    report = check.run(f"{SUBJECTS}:small_fp8_gemm", ["sm_80", "sm_89", "gfx90a", "gfx942"], strict=True)
    assert [(x.target, x.severity, x.kind) for x in report.findings] == [
        ("sm_80", "error", "compile"),
        ("sm_89", "error", "known-fault"),
        ("gfx90a", "error", "dtype"),
        ("gfx942", "error", "dtype"),
    ]
    assert "fp8e4nv" in report.findings[0].message
    assert "float8_e4m3fnuz" in report.findings[3].message


def test_inductor_output_that_overruns():
    report = check.run(HERE / "inductor/overruns.py", "sm_100")
    [finding] = report.findings
    assert (finding.kind, finding.limit) == ("shared-memory", 232_448)
    assert finding.value >= 262_144
    assert "fits with NUM_STAGES=" in finding.message
    assert linecache.getline(finding.file, finding.line).startswith(f"def {finding.kernel}(")
    assert [kernel.overflow for kernel in report.kernels if kernel.name == finding.kernel] == ["safe"]


@pytest.mark.exhaustive
def test_inductor_output_that_fits():
    report = check.run(HERE / "inductor/fits.py", ["sm_90", "sm_100", "sm_120"])
    assert report.findings == []
    assert [max(x.shared_memory for x in report.kernels if x.target == name) for name in report.targets] == [8192] * 3


def test_what_cannot_be_checked_is_said_to_be_so():
    targets = ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"]
    report = check.run(f"{SUBJECTS}:goes_wrong", targets)
    assert [kinds(about(report, target=target)) for target in targets] == [
        [("unchecked", "no-launch")],
        [("error", "overflow"), ("unchecked", "crash")],
        [("unchecked", "crash")],
        [("error", "compile")],
        [("unchecked", "crash"), ("warning", "host-read")],
    ]
    assert "KeyError: '[red]mine'" in str(report)
    assert report.exit_code == 2


@pytest.mark.exhaustive
def test_a_compiler_or_a_function_that_hangs():
    report = check.run(f"{SUBJECTS}:goes_wrong", ["sm_90", "sm_103"], timeout=2)
    assert kinds(report.findings) == [("unchecked", "timeout")] * 2
    assert report.exit_code == 2


@pytest.mark.exhaustive
def test_an_analysis_that_hangs_or_fails_leaves_the_check_incomplete():
    report = check.run(f"{SUBJECTS}:analysis_goes_wrong", ["sm_80", "sm_90"], timeout=2, overflow_only=True)
    assert kinds(report.findings) == [("unchecked", "crash"), ("unchecked", "timeout")]
    assert [kernel.overflow for kernel in report.kernels] == ["unknown"] * 2
    assert report.exit_code == 2


@triton.jit
def fill(x, stride):
    tl.store(x + tl.program_id(0) * stride, 1)


def launch(rows, device):
    triton.autotune([triton.Config({}, 1), triton.Config({}, 2)], [], cache_results=True)(fill)[(rows,)](
        torch.empty(rows, 4096, device=device), 4096
    )


def test_a_callable_is_checked_without_touching_the_caller(tmp_path, monkeypatch):
    for name in ("HOME", "TRITON_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("TRITON_INTERPRET", "1")

    def state():
        return dict(os.environ), triton.runtime.driver._active, triton.compile, dict(fill.device_caches)

    before = state()
    report = check.run(functools.partial(launch, 2**19), "sm_90")
    assert report.ok
    assert [kernel.overflow for kernel in report.kernels] == ["safe", "safe"]
    assert state() == before
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (lambda device: None, {}, "top level"),
        (3, {}, "must be a callable"),
        (fill, {}, "is a kernel, but must be a function that takes a device"),
        ("missing.py:f", {}, "missing.py is not a file"),
        (SUBJECTS, {}, "subjects.py:FUNCTION"),
        (launch, {"targets": "sm_1"}, "sm_120 .rtx5090"),
        (launch, {"targets": []}, "targets is empty"),
        (launch, {"targets": 90}, "unknown target '90'"),
        (launch, {"timeout": 0}, "timeout is 0"),
        (launch, {"timeout": None}, "timeout is None"),
        (launch, {"values": [1]}, "must map"),
        (launch, {"values": {"a.py": 1}}, "must be 'FILE.py:LINE'"),
        (launch, {"values": {"a.py:3": "1"}}, "must be an integer"),
    ],
)
def test_bad_arguments(function, options, words):
    with pytest.raises(ValueError, match=words):
        check.run(function, **options)
