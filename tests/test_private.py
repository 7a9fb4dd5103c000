"""Other libraries' private names stay in the files that are meant for them."""

import ast
from pathlib import Path

import pytest
import torch

from anymoe.private import require

SOURCE = Path(__file__).parents[1] / "src" / "anymoe"
HOMES = ("private/*.py", "models/private.py", "check/*_internals.py", "check/inductor.py")
OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields", "_exit"}


def names_in(tree):
    """Attributes and imported names, with `require` standing for whatever it looks up."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Import):
            yield from (part for alias in node.names for part in alias.name.split("."))
        elif isinstance(node, ast.ImportFrom) and node.module == "anymoe.private":
            yield from ("_by_require" for alias in node.names if alias.name == "require")
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("anymoe"):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "setattr", "hasattr"):
            yield str(getattr(node.args[1], "value", ""))


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id


def test_no_other_file_uses_one():
    trees = {file: ast.parse(file.read_text()) for file in SOURCE.rglob("*.py") if not any(map(file.match, HOMES))}
    ours = OF_NAMED_TUPLES.union(*map(defined_in, trees.values()))
    used = {(file.name, name) for file, tree in trees.items() for name in names_in(tree)}
    assert {(file, name) for file, name in used if name[:1] == "_" != name[1:2] and name not in ours} == set()


@pytest.mark.parametrize("path", ["torch._C:_no_such_name", "torch._no_such_module:name"])
def test_a_missing_name_is_an_error_that_names_the_release(path):
    with pytest.raises(ImportError, match="no_such") as caught:
        require(path)
    assert f"which torch {torch.__version__} lacks" in str(caught.value)
