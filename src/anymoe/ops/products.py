"""The grouped products of one call, on one back end and in one precision."""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from anymoe.formats.codes import Codes, Stack
from anymoe.operands import Gathered, Operand, Scaled
from anymoe.ops.backend import backend


class Products(NamedTuple):
    """Prepares GEMM operands. Without `fp8` they pass as they are."""

    run: ModuleType
    fp8: torch.dtype | None

    def rows(self, x: Tensor) -> Operand:
        """The left operand of `ragged_rows`."""
        return self.run.quantize_rows(x, self.fp8) if self.fp8 else x

    def routed(self, rows: Gathered, b: Stack) -> Operand:
        """The same from tokens, for a product with b. They are copied into expert order unless gathering them pays."""
        (count, _), (groups, _, cols) = rows.shape, b.shape
        if self.fp8:
            return self.run.quantize_rows(rows.tokens, self.fp8, False, rows.inverse, count)
        if isinstance(b, Tensor) and self.run.gathers(rows.tokens, count // groups, cols):
            return rows
        return self.run.spread(rows.tokens, rows.inverse, count)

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

    def weight_gradient(self, a: Operand, grad: Operand, offsets: Tensor, b: Tensor) -> Tensor:
        """The gradient of b in a grouped `a @ b`. It has b's memory order, which spares autograd a copy.

        In FP8 the operands come unquantized, since this product needs other scales than `rows` gives.
        """
        if _is_transposed(b):
            a, grad = grad, a
        if self.fp8:
            c = self.run.ragged_reduction_fp8(a, grad, offsets, self.fp8)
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
