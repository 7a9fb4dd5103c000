"""The grouped products of one call, on one back end and in one precision."""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from anymoe.formats.codes import Codes, Stack
from anymoe.ops.backend import backend
from anymoe.scaled import Operand, Scaled


class Products(NamedTuple):
    """Prepares GEMM operands. Without `fp8` they pass as they are."""

    run: ModuleType
    fp8: torch.dtype | None

    def rows(self, x: Tensor, inverse: Tensor | None = None, count: int | None = None) -> Operand:
        """The left operand of `ragged_rows`. With `inverse`, x holds tokens, which are copied into expert order."""
        if self.fp8:
            return self.run.quantize_rows(x, self.fp8, False, inverse, count)
        return x if inverse is None else self.run.spread(x, inverse, count)

    def stack(self, b: Stack) -> Operand | Codes:
        """The right operand of `ragged_rows`, [G,K,N]. In FP8 it is contiguous along K, with scales [G,N]."""
        if not self.fp8 or isinstance(b, Codes):
            return b
        G, K, N = b.shape
        if _is_transposed(b):
            q, scales, _ = self.run.quantize_rows(b.mT.reshape(G * N, K), self.fp8)
            return Scaled(q.view(G, N, K).mT, scales.view(G, N), b.dtype)
        offsets = torch.arange(G + 1, dtype=torch.int32, device=b.device) * K
        q, scales, _ = self.run.quantize_groups(b.reshape(G * K, N), offsets, self.fp8)
        return Scaled(q.unflatten(0, (G, K)), scales, b.dtype)

    def weight_gradient(
        self,
        a: Tensor,
        grad: Tensor,
        offsets: Tensor,
        b: Tensor,
        a_order: Tensor | None = None,
        grad_order: Tensor | None = None,
    ) -> Tensor:
        """The gradient of b in a grouped `a @ b`. It has b's memory order, which spares autograd a copy.

        In FP8, an operand may be given as tokens with the order of their slots, and is gathered as it is quantized.
        """
        if _is_transposed(b):
            a, a_order, grad, grad_order = grad, grad_order, a, a_order
        if self.fp8:
            c = self.run.ragged_reduction_fp8(a, a_order, grad, grad_order, offsets, self.fp8)
        else:
            c = self.run.ragged_reduction(a, grad, offsets)
        return c.mT if _is_transposed(b) else c


@contextlib.contextmanager
def products(tensor: Tensor, fp8: bool) -> Iterator[Products]:
    """For the tensor's device. A GPU without FP8 refuses it here, before any launch."""
    with backend(tensor) as run:
        yield Products(run, run.fp8_dtypes()[0] if fp8 else None)


def _is_transposed(b: Tensor) -> bool:
    return b.stride(1) < b.stride(2)


def empty_weight_gradient(b: Tensor) -> Tensor:
    """The fake form of `Products.weight_gradient`."""
    return b.new_empty(b.mT.shape).mT if _is_transposed(b) else b.new_empty(b.shape)
