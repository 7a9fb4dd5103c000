"""`anymoe.batch_invariant`. It holds for all threads, since autograd recomputes checkpoints on its own."""

_state = {"on": False}


class batch_invariant:
    """Makes a token's bits depend on neither the batch's size, its other tokens, nor whether gradients are on.

    As a context manager it holds within its block. As a plain call it stays as it is set.
    """

    def __init__(self, enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(f"enabled is a {type(enabled).__name__}, but must be True or False")
        self._before, _state["on"] = _state["on"], enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _state["on"] = self._before


def is_invariant() -> bool:
    return _state["on"]
