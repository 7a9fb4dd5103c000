"""The names that other libraries do not promise to keep: one file for each library.

transformers' are in `anymoe.models.private`. The checker, which replaces parts of PyTorch and Triton
in a process of its own, keeps those in `check/torch_internals.py` and `check/triton_internals.py`.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Collection
from typing import Any


def require(path: str) -> Any:
    """The object at "module:attribute", or an error that says which release lacks it."""
    library = importlib.import_module(path.partition(":")[0].partition(".")[0])
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"anymoe needs {path.replace(':', '.')}, which {library.__name__} {library.__version__} lacks: upgrade "
            f"anymoe, or install an earlier {library.__name__}"
        ) from error


def checked_name(path: str, known: Collection[str] = ()) -> str:
    """The last name of the path. `known` has those that no class holds, such as keywords and objects' attributes."""
    if (name := path.rpartition(".")[2]) not in known:
        require(path)
    return name


def wraps(path: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator that puts its function in the place of the one at "module:attribute", which it gets first."""

    def replace(function: Callable[..., Any]) -> None:
        module, _, attribute = path.partition(":")
        (owner, _, name), original = attribute.rpartition("."), require(path)
        wrapper = functools.wraps(original)(lambda *args, **kwargs: function(original, *args, **kwargs))
        setattr(require(f"{module}:{owner}"), name, wrapper)

    return replace
