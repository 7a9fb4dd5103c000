"""The names that other libraries do not promise to keep: one file for each library.

transformers' and accelerate's are in `anymoe.models.private`. The checker, which replaces parts of PyTorch and Triton
in a process of its own, keeps those in `check/torch_internals.py` and `check/triton_internals.py`.
"""

import functools
import importlib
import pkgutil
from typing import Any


@functools.cache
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
