"""Changes one object, and no other of its class, for the length of a block."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    held = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(held)


def with_defaults(owner: Any, method: str, **defaults: Any) -> contextlib.AbstractContextManager[None]:
    return replaced(owner, **{method: functools.partial(getattr(owner, method), **defaults)})
