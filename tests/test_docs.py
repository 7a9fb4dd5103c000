"""Runs the manual's Python blocks, parses its commands and follows its links.

A page's blocks run in order and share their names, in a folder where the models that they name are tiny local ones.
A comment on a block's first line sets it apart:

    # Start with torchrun --nproc-per-node 2    a program of its own, on that many ranks
    # name.py                                   a file, which later blocks may import
"""

import contextlib
import re
import runpy
import shlex
import socket
import sys
import textwrap
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import typer

import ranks
from anymoe.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SERVER = "127.0.0.1:8000"
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
TORCHRUN = re.compile(r"\s*# Start with torchrun --nproc-per-node (\d+)\n")
FILE = re.compile(r"\s*# (\w+\.py)\n")
ranks.preload("anymoe.models", "transformers.models.granitemoe.modeling_granitemoe")


def blocks(page, language):
    """Each is preceded by blank lines, so that a traceback gives the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    fences = [fence for fence in FENCE.finditer(text) if fence[2] == language]
    assert len(fences) == len(re.findall(rf"```{language}\b", text)), f"{page.name} has a malformed block"
    return ["\n" * text.count("\n", 0, fence.start(3)) + textwrap.dedent(fence[3]) for fence in fences]


def programs():
    for page in PAGES:
        found = [block for block in blocks(page, "python") if TORCHRUN.match(block)]
        for block in found[page.name == "parallel.md" :]:  # test_shard_training.py runs its first, and checks more
            yield pytest.param(page, block, id=f"{page.name}:{len(block) - len(block.lstrip()) + 1}")


def commands(script):
    """The arguments of each `anymoe ...` and `... -m anymoe ...`."""
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split, command = True, []
        for word in [*words, ";"]:
            if not re.fullmatch(r"[;&|<>()]+", word):
                command.append(word)
                continue
            if "anymoe" in command:
                before = command[: command.index("anymoe")]
                if before[-1:] == ["-m"] or all("=" in setting for setting in before):
                    yield command[len(before) + 1 :]
            command = []


def parse(arguments):
    group = typer.main.get_command(app)
    name, *options = arguments
    with contextlib.suppress(typer.Exit):  # as --help does
        if name.startswith("-"):
            group.make_context("anymoe", arguments)
        assert name in group.commands, f"anymoe has no command {name}"
        group.commands[name].make_context(name, options)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel
    from transformers import GraniteMoeConfig, GraniteMoeForCausalLM, PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("models")
    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_local_experts": 4, "max_position_embeddings": 16}
    GraniteMoeForCausalLM(GraniteMoeConfig(**sizes)).save_pretrained(folder / GRANITE)
    words = Tokenizer(WordLevel({f"w{i}": i for i in range(16)}, unk_token="w3"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages[0].content }}")
    tokenizer.save_pretrained(folder / GRANITE)
    (folder / "path/to").mkdir(parents=True)
    (folder / "path/to/an-nvfp4-model").symlink_to(ROOT / "tests/models/checkpoints/nvfp4-modelopt")
    return folder


@pytest.fixture
def folder(models, tmp_path, monkeypatch):
    for entry in models.iterdir():
        (tmp_path / entry.name).symlink_to(entry)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path


@contextlib.contextmanager
def served():
    """What `anymoe serve` would start, but on a free port."""
    from anymoe.models.generate.source import Source

    server = pytest.importorskip("anymoe.models.server.app").build(Source(GRANITE))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(30)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_examples_run(page, folder):
    names = {"__name__": "__main__"}
    with contextlib.ExitStack() as stack:
        for index, block in enumerate(blocks(page, "python")):
            if TORCHRUN.match(block):
                continue
            if "import triton" in block:
                pytest.importorskip("triton")
            if SERVER in block:
                block = block.replace(SERVER, stack.enter_context(served()))
            # From a file, since Triton reads its kernels' source.
            file = folder / f"{page.stem}_{index}.py"
            if named := FILE.match(block):
                file, block = folder / named[1], block.lstrip()
                stack.callback(sys.modules.pop, file.stem, None)
            file.write_text(block, encoding="utf-8")
            exec(compile(block, file, "exec"), names | {"__name__": file.stem} if named else names)


def run_on_a_rank(file):
    """The ranks have their process group already, and keep it for the next test."""
    kept = mock.patch.multiple(torch.distributed, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT)
    with kept, contextlib.chdir(file.parent), mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
        runpy.run_path(str(file), run_name="__main__")


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would take a GPU for each rank")
@pytest.mark.parametrize(("page", "block"), list(programs()))
def test_the_programs_run_on_several_ranks(page, block, models):
    file = models / f"{page.stem}.py"
    file.write_text(block, encoding="utf-8")
    ranks.run(int(TORCHRUN.match(block)[1]), run_on_a_rank, file)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.name)
def test_the_commands_parse(page):
    for arguments in commands("".join(blocks(page, "sh"))):
        parse(arguments)


def test_a_wrong_command_would_be_found():
    script = 'pip install anymoe && A=1 anymoe doctor --jason | cat  # anymoe x\ntorchrun -m anymoe \\\n  ask "a; b"'
    option, command = commands(script)
    assert command == ["ask", "a; b"]
    with pytest.raises(Exception, match="No such option"):
        parse(option)
    with pytest.raises(AssertionError, match="no command ask"):
        parse(command)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def prose(page):
        return FENCE.sub("", page.read_text(encoding="utf-8"))

    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme] == []
