"""`anymoe.batch_invariant`. It holds for all threads, since autograd recomputes checkpoints on its own."""

import torch

_state = {"on": False}


class batch_invariant:
    """Makes a token's bits depend on neither the batch's size, its other tokens, nor whether gradients are on.

    As a context manager it holds within its block. As a plain call it stays as it is set.
    """

    def __init__(self, enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(f"enabled is a {type(enabled).__name__}, but must be True or False")
        self._enabled, self._before = enabled, is_invariant()
        _switch(enabled)

    def __enter__(self) -> None:
        _switch(self._enabled)

    def __exit__(self, *_: object) -> None:
        _switch(self._before)


def _switch(on: bool) -> None:
    if torch.compiler.is_dynamo_compiling():  # which then runs the caller uncompiled, unless under `fullgraph`
        raise RuntimeError("a compiled graph's kernels would not see batch_invariant change: set it outside the graph")
    _state["on"] = on


def is_invariant() -> bool:
    return _state["on"]
