import runpy
import shlex
from pathlib import Path

import pytest
import typer
from models.test_resuming import make_tokenizer
from typer.testing import CliRunner

from anymoe.cli import app

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore:.*pin_memory")]
CHAT = "{% for turn in messages %}{{ turn.content }} {{ '<end> ' if turn.role == 'assistant' }}{% endfor %}"


@pytest.fixture
def example():
    pytest.importorskip("trl")
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune.py"))


def test_the_loss_falls_as_stock_pefts_and_generate_shows_what_was_learnt(example, tiny, tmp_path, capsys):
    tiny("granitemoe", intermediate_size=32, logits_scaling=0.25).save_pretrained(base := tmp_path / "my base")
    tokenizer = make_tokenizer()
    tokenizer.chat_template = CHAT
    tokenizer.save_pretrained(base)
    (text := tmp_path / "notes.txt").write_text("w1 w2 w30 w20\n\nw3 w4 w41 w7\n", "utf-8-sig", newline="\r\n")
    losses = example["finetune"](tmp_path / "tuned", text, str(base), steps=30, learning_rate=0.02, compare=True)
    ours, stock = losses.values()
    assert ours[:5] == pytest.approx(stock[:5], rel=0.05)
    assert max(ours[-1], stock[-1]) < ours[0] / 10
    command = shlex.split(capsys.readouterr().out.rpartition("learnt: anymoe ")[2])
    assert CliRunner().invoke(app, command).stdout.split() == ["w30", "w20"]


def test_a_quantized_checkpoint_keeps_its_format(example, tiny, tmp_path, capsys):
    tiny("granitemoe", intermediate_size=32, logits_scaling=0.25).save_pretrained(base := tmp_path / "base")
    tokenizer = make_tokenizer()
    tokenizer.chat_template = CHAT
    tokenizer.save_pretrained(base)
    out = str(tmp_path / "int4")
    assert CliRunner().invoke(app, ["export", str(base), out, "--quantize", "int4"]).exit_code == 0
    (text := tmp_path / "notes.txt").write_text("w1 w2 w30 w20\n\nw3 w4 w41 w7\n")
    example["finetune"](tmp_path / "tuned", text, out, steps=30, learning_rate=0.02)
    command = shlex.split(capsys.readouterr().out.rpartition("learnt: anymoe ")[2])
    assert CliRunner().invoke(app, command).stdout.split() == ["w30", "w20"]
    with pytest.raises(typer.BadParameter, match="needs 16-bit weights"):
        example["finetune"](tmp_path / "tuned", text, out, compare=True)


def test_any_paragraph_gives_a_prompt_and_an_answer(example, tmp_path):
    (text := tmp_path / "notes.txt").write_text("Title\n\nWho? Me.\nAnd you.\n \none two three", "utf-8")
    assert example["read_pairs"](text) == [["Who?", "Me.\nAnd you."], ["one", "two three"]]
    for content, fault in ((b"\n", "two words"), (b"\xff", "UTF-8")):
        text.write_bytes(content)
        with pytest.raises(typer.BadParameter, match=fault):
            example["read_pairs"](text)
