"""`AllToAllV`: each rank sends each other rank as many rows as it likes."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad
from torch.distributed.device_mesh import DeviceMesh

from anymoe.parallel.link import Link
from anymoe.parallel.operators import operator_for
from anymoe.parallel.transport.headers import DEFAULT_TIMEOUT, Settings


class AllToAllV:
    """A differentiable all-to-all of rows. Every rank of the group makes it, and calls it, in the same order.

    Args:
        group: a process group, or None for all ranks.
        max_rows: the most rows that one rank may receive in a call. None sets no limit, and needs `collective`.
        width, dtype, device: of the rows.
        transport: "peer", a Triton kernel over symmetric memory that never waits for the host; "collective",
            `all_to_all_single`; or "auto", which takes `peer` if it works on every rank.
        extra_bytes: room in each row for the extras that travel with it.
        timeout: seconds to wait for another rank.

    Attributes:
        transport: "peer" or "collective".
        reason: why.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        *,
        max_rows: int | None,
        width: int,
        dtype: torch.dtype,
        device: torch.device | str,
        transport: str = "auto",
        extra_bytes: int = 0,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            advice = "start with torchrun and call torch.distributed.init_process_group first"
            advice = "pass mesh.get_group()" if isinstance(group, DeviceMesh) else advice
            raise ValueError(f"group is {group!r}, but must be a process group that this rank is in: {advice}")
        self._max_rows, device = max_rows, torch.empty(0, device=device).device
        self._link = Link(group, device, Settings(max_rows, width, dtype, extra_bytes, timeout), transport)
        self._layer = self._link.add_layer(f"an AllToAllV of width {width}")
        self.transport, self.reason = self._link.transport.name, self._link.reason

    def __call__(self, x: Tensor, splits: Tensor, *extras: Tensor) -> tuple[Tensor, ...]:
        """Sends the first `splits[0]` rows of x to rank 0, the next `splits[1]` to rank 1, and so on.

        Args:
            x: [rows, width]. Rows past `splits.sum()` are not read, and their gradient is zero.
            splits: [ranks], integers on x's device.
            extras: tensors [rows, ...] of any dtype, which travel with x.

        Returns:
            `out, out_splits, *extras`. `out` starts with the received rows, by source rank, and `out_splits` (int64)
            counts them. Under `peer` it has `max_rows` rows, of which the rest are zero.
        """
        return self._move(x, splits, extras, self._max_rows if self.transport == "peer" else None, reverse=False)

    def reverse(self, x: Tensor, splits: Tensor, *extras: Tensor, rows: int) -> tuple[Tensor, ...]:
        """The way back: `reverse(out, out_splits, rows=len(x))` returns every row to where it came from.

        It is a call in which `max_rows` limits the rows sent. The results have `rows` rows, zero past those received.
        """
        if not isinstance(rows, int | torch.SymInt) or rows < 0:
            raise ValueError(f"rows is {rows!r}, but must be an integer of at least 0")
        return self._move(x, splits, extras, rows, reverse=True)

    def check(self) -> None:
        """Waits for the exchanges begun so far, replays of a CUDA graph included, and raises their fault if any."""
        self._link.check()

    def _move(
        self, x: Tensor, splits: Tensor, extras: tuple[Tensor, ...], rows: int | None, reverse: bool
    ) -> tuple[Tensor, ...]:
        for name, tensor in (("x", x), ("splits", splits), *(("an extra", extra) for extra in extras)):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a tensor")
            if forward_ad.unpack_dual(tensor).tangent is not None:  # a custom operator would drop it without a word
                raise NotImplementedError(f"{name} has a tangent, but anymoe has no forward-mode derivatives")
        operator = operator_for(self.transport)
        anchor = None if x.requires_grad else self._link.anchor
        out, *others, out_splits = operator([x, *extras], splits, anchor, self._link.name, rows, reverse, False)
        return out, out_splits, *others
