"""The thing to check, in a form that another process can load."""

import importlib
import importlib.util
import inspect
import io
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

_NEEDS_LAUNCHER = "is a kernel, but must be a function that takes a device and launches it"


@dataclass(frozen=True)
class Subject:
    """A function in a file, a pickled callable, or with neither a file that Inductor wrote."""

    file: str = ""
    name: str = ""
    pickled: bytes = b""

    @property
    def generated(self) -> bool:
        return not (self.name or self.pickled)

    def load(self) -> Callable[[Any], object]:
        if self.pickled:
            return pickle.loads(self.pickled)
        if _is_kernel(found := _find("", self.file, self.name)):
            raise MissingError(f"{self.name} {_NEEDS_LAUNCHER}.")
        return found


def find_subject(given: Callable[[Any], object] | str | os.PathLike[str]) -> Subject:
    if _is_kernel(given):
        raise ValueError(f"function {_NEEDS_LAUNCHER}")
    if callable(given):
        stream = io.BytesIO()
        try:
            _Pickler(stream).dump(given)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ValueError(f"function cannot be sent to the checking process: {error}") from None
        return Subject(pickled=stream.getvalue())
    if not isinstance(given, str | os.PathLike):
        raise ValueError(f"function is {given!r}, but must be a callable, 'FILE.py:FUNCTION' or a path")
    file, name = os.fspath(given), ""
    if ":" in file and not os.path.exists(file):
        file, _, name = file.rpartition(":")
    if not os.path.isfile(file):
        raise ValueError(f"{file} is not a file")
    if name and not file.endswith(".py"):
        raise ValueError(f"{file} is not a Python file")
    if not name and "async_compile.triton(" not in Path(file).read_text(errors="replace"):
        raise ValueError(f"{file} holds no kernel that torch.compile wrote; to check a function, give {file}:FUNCTION")
    return Subject(os.path.abspath(file), name)


class MissingError(Exception):
    """The file has no such function."""


class _Pickler(pickle.Pickler):
    """Names a function by its file too: a script's or a test's module often cannot be imported by name."""

    def reducer_override(self, value: Any) -> Any:
        if not inspect.isfunction(value) or value is _find:
            return NotImplemented
        file = getattr(sys.modules.get(value.__module__), "__file__", None) or ""
        if "<" in value.__qualname__ or not os.path.isfile(file):
            raise pickle.PicklingError(f"{value.__qualname__} is not defined at the top level of a file")
        return _find, (value.__module__, os.path.abspath(file), value.__qualname__)


def _is_kernel(value: object) -> bool:
    runtime = sys.modules.get("triton.runtime")  # whoever holds a kernel has imported it
    return runtime is not None and isinstance(value, runtime.KernelInterface)


def _find(module: str, file: str, name: str) -> Any:
    loaded = _import(module, Path(file))
    try:
        return reduce(getattr, name.split("."), loaded)
    except AttributeError:
        raise MissingError(f"{file} has no function {name!r}.") from None


def _import(name: str, file: Path) -> ModuleType:
    """Imports a file under its own name where that finds it, so that its relative imports work."""
    root, parts = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").exists():
        root, parts = root.parent, [root.name, *parts]
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    for candidate in (name, ".".join(parts)):
        try:
            spec = importlib.util.find_spec(candidate) if candidate else None
        except (ImportError, ValueError):
            continue
        if spec and spec.origin and Path(spec.origin).resolve() == file.resolve():
            return importlib.import_module(candidate)
    name = f"_checked_{file.stem}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
