"""An all-to-all of rows as four launches. Only those of one program wait, so nothing needs to be resident together."""

from collections.abc import Sequence

import torch

from anymoe.kernels.exchange.barrier import barrier
from anymoe.kernels.exchange.buffers import Buffers
from anymoe.kernels.exchange.copy_rows import copy_rows
from anymoe.kernels.exchange.handshake import handshake


def all_to_all(
    buffers: Buffers,
    tensors: Sequence[torch.Tensor],
    splits: torch.Tensor,
    tag: torch.Tensor | None,
    header: Sequence[int],
    rows: int,
    *,
    reverse: bool,
    zero: bool,
    direct: bool = True,
) -> list[torch.Tensor]:
    """Fresh tensors of `rows` rows, and then the splits received. `direct` lets a rank's own rows skip the buffer."""
    tensors = [tensor.contiguous() for tensor in tensors]
    results = [tensor.new_empty(rows, *tensor.shape[1:]) for tensor in tensors]
    out_splits, own = buffers.table.new_empty(buffers.world), buffers.rank if direct else -1
    splits = splits.contiguous() if splits.dtype == torch.int64 else out_splits.new_empty(buffers.world).copy_(splits)
    handshake(buffers, splits, tag, header)
    if buffers.world > 1 or not direct:
        copy_rows(buffers, tensors, results, out_splits, receive=False, reverse=reverse, zero=zero, own=own)
        barrier(buffers)
    copy_rows(buffers, tensors, results, out_splits, receive=True, reverse=reverse, zero=zero, own=own)
    return [*results, out_splits]
