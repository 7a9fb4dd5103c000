"""A back end for meta tensors that launches nothing. It has the variants of Hopper's kernel compiled side by side."""

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton
from torch import Tensor

from anymoe.kernels.gemm import hopper
from anymoe.kernels.gemm.ragged_reduction import ragged_reduction
from anymoe.kernels.gemm.ragged_rows import ragged_rows, ragged_rows_activated


class _StandIn:
    """The products go through their real launchers. The rest only give results of the right shape."""

    gathers = staticmethod(hopper.gathers)
    ragged_reduction = staticmethod(ragged_reduction)
    ragged_rows = staticmethod(ragged_rows)
    ragged_rows_activated = staticmethod(ragged_rows_activated)

    def spread(self, x: Tensor, inverse: Tensor, count: int) -> Tensor:
        return x.new_empty(count, x.shape[1])

    def combine(self, rows: Tensor, inverse: Tensor, weights: Tensor | None = None) -> Tensor:
        return rows.new_empty(len(inverse), rows.shape[1])

    def activation_backward(self, grad: Tensor, pre: Tensor, weights: Tensor, *_: Any) -> tuple[Tensor, ...]:
        return pre, pre, weights, grad


def _rehearse(step: Callable[[Any], None]) -> None:
    def run() -> None:
        hopper.REHEARSING.set(True)
        # A variant that fails here fails again at its launch, if it has one.
        with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            step(_StandIn())

    contextvars.Context().run(run)  # a new one, since Triton refuses to nest the mode in a caller's own


def rehearsal(x: Tensor, rows: int, cols: int) -> Callable[[Callable[[Any], None]], None] | None:
    """What calls a step with this back end, or None if Hopper's kernel does not take such a product of x."""
    return _rehearse if hopper.takes(x.dtype, rows, cols) and not x.is_meta else None
