import json

import pytest
from typer.testing import CliRunner

from anymoe.bench import baseline
from anymoe.cli import app

SMALL = ["--hidden", "64", "--intermediate", "32", "--experts", "8", "--top-k", "2", "--tokens", "24"]


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *SMALL, *arguments])


@pytest.mark.parametrize("model", ["qwen3-30b", "gpt-oss-20b", "llama4-maverick"])
def test_json_holds_both_implementations_figures(model):
    done = bench("--model", model, "--json")
    assert done.exit_code == 0, done.output
    report = json.loads(done.stdout)
    assert (report["hidden"], report["top_k"], report["dtype"]) == (64, 2, "bfloat16")
    rows = [(row["tokens"], row["implementation"]) for row in report["results"]]
    assert rows == [(tokens, name) for tokens in (24, 1, 16, 64) for name in ("anymoe", "grouped_mm")]
    assert all({"forward_ms", "step_ms"} <= row.keys() for row in report["results"][:2])
    assert all("decode_ms" in row for row in report["results"][2::2])


def test_widths_that_pytorch_refuses_are_still_timed_for_anymoe():
    done = bench("--hidden", "37")
    assert done.exit_code == 0, done.output
    assert "step, ms" in done.stdout
    assert "grouped_mm was not timed: " in done.stdout


def test_a_disagreement_is_reported_and_not_timed(monkeypatch):
    right = baseline.pytorch_experts
    monkeypatch.setattr(baseline, "pytorch_experts", lambda *args, **options: right(*args, **options).roll(1, 1))
    done = bench()
    assert done.exit_code == 1
    assert "grouped_mm was not timed: a row differs" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--model", "none"], "qwen3-30b"), (["--top-k", "9"], "there are 8 experts"), (["--tokens", "0"], "--tokens")],
)
def test_bad_options(arguments, message):
    done = bench(*arguments)
    assert done.exit_code == 2
    assert message in done.stderr
