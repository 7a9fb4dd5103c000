"""Acts when another library is imported, so that programs which never use it neither need it nor wait for it."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Call `action` as soon as this module has been imported, which may be now."""
    if sys.modules.get(name):
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action, self.asking = name, action, False

    def find_spec(self, name: str, *_: Any) -> Any:
        """What the other finders give. It stays among them, since libraries also ask without importing."""
        if name != self.name or self.asking:
            return None
        self.asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.asking = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # an archive has one loader for all its modules
                    self.action()

            spec.loader.exec_module = execute_and_act
        return spec
