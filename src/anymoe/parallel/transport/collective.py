"""The transport over `all_to_all_single`, which works wherever the process group does."""

import contextlib
import datetime
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anymoe.parallel.agreement import gather
from anymoe.parallel.transport.headers import Settings, judge, make_header, row_bytes, silence
from anymoe.parallel.transport.places import forget_places, places_of
from anymoe.private.torch import watchdog_seconds

_GRACE = 2.0  # seconds that ranks get to answer a roll call, at the least
_SHARE = 0.8  # of the time after which NCCL's watchdog would end the job, naming nobody
_GLANCE = datetime.timedelta(seconds=0.2)  # between two looks at the device, of a host that waits for others
_left_waiting: list[Any] = []  # lines with a meeting that will not end, for which freeing them would wait


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class Collective:
    """Gathers the headers on the host, then sends each tensor as bytes. It holds no buffer."""

    name = "collective"

    def __init__(self, group: dist.ProcessGroup, settings: Settings, device: torch.device) -> None:
        self.group, self.settings, self.device = group, settings, device
        self.key, self.places = gather(group, device, uuid.uuid4().hex)[0], places_of(group, device)
        self.rank, self.world = group.rank(), group.size()
        self.nccl = f"{device.type}:nccl" in dist.get_backend_config(group)
        self.lost: list[int] = []

    def timeout(self) -> float:
        """Asked anew each time, since trainers shorten their groups' after the first step."""
        wanted = self.settings.timeout
        return min(wanted, _SHARE * watchdog_seconds(self.group, self.device)) if self.nccl else wanted

    def meet(self, place: int, first: int = 0, second: int = 0, peer: Any = None) -> list[list[int]]:
        """Each rank's two numbers, once all have come to the same place. No rows may move before that.

        With a `peer` transport, this rank's device has been sent to that place too. It finds the ranks that went
        elsewhere without their hosts, and its verdict goes first. The host waits for it only if there is a doubt.
        """
        mine = [place, first, second, 0]
        if peer is not None:
            mine[3], peer.calls = peer.calls, 0
        with self._watching(place, peer) as poll:
            if (line := self.places.line) is not None:
                table = self.tell(torch.tensor(mine, device="cpu"), line, poll)
            elif capturing(self.device):
                table = [mine]
            else:
                if peer is not None:
                    peer.check()
                table = self.tell(torch.tensor(mine, device=self.device), None, poll)
        if any(row != mine for row in table) and all(row[3] for row in table) and not capturing(self.device):
            peer.check()
        self.places.compare([row[0] for row in table])
        return [row[1:3] for row in table]

    def _watching(self, place: int, peer: Any) -> contextlib.AbstractContextManager[Any]:
        """How a host that waits hears of a fault from the devices. Without a `peer`, it tells them where it is."""
        if peer is not None or not self.places.boards or capturing(self.device):
            return contextlib.nullcontext(peer and peer.poll)
        return next(iter(self.places.boards.values())).waiting(place, self.places.mismatch)

    def move(
        self, tensors: Sequence[Tensor], splits: Tensor, rows: int | None, reverse: bool, raw: bool, place: int
    ) -> list[Tensor]:
        self.meet(place)
        header = make_header(self.settings, self.device, self.world, tensors, splits, rows, reverse, raw)
        mine, fields = torch.tensor([*header] + [0] * self.world, device=self.device), len(header)
        if not header.complaint:
            mine[fields:] = splits
        table = self.tell(mine)
        judge(self.settings, self.places, table)
        sent, received = table[self.rank][fields:], [row[fields + self.rank] for row in table]
        out_splits = torch.tensor(received, device=self.device)
        return [*self._carry(tensors, sent, received, rows), out_splits]

    def tell(self, values: Tensor, line: Any = None, poll: Callable[[], None] | None = None) -> list[list[int]]:
        """Every rank's vector of integers, on the host."""
        gathered = values.new_empty(self.world, len(values))
        self.all_to_all(gathered, values.expand_as(gathered).contiguous(), [], [], blocks=True, line=line, poll=poll)
        return gathered.tolist()

    def _carry(self, tensors: Sequence[Tensor], sent: list[int], received: list[int], rows: int | None) -> list[Tensor]:
        """Moves rows whose splits are agreed. The results are as long as what arrives, or zero-padded to `rows`."""
        total, results = sum(received), []
        for tensor in tensors:
            result = tensor.new_empty(total if rows is None else rows, *tensor.shape[1:])
            target = _as_bytes(result)
            self.all_to_all(target[:total], _as_bytes(tensor[: sum(sent)].contiguous()), received, sent, blocks=False)
            target[total:].zero_()
            results.append(result)
        return results

    def check(self) -> None:
        """Other faults are raised by the call that has them."""
        if self.lost:
            raise silence(self.lost, self.timeout())

    def all_to_all(
        self,
        target: Tensor,
        source: Tensor,
        received: list[int],
        sent: list[int],
        blocks: bool,
        line: Any = None,
        poll: Callable[[], None] | None = None,
    ) -> None:
        """With a time-out that names the rank. Under NCCL that needs the host to wait, which it does if `blocks`.

        `poll` ends a wait by raising.
        """
        self.check()
        if poll is not None:
            poll()
        nccl, seconds, options = self.nccl and line is None, self.timeout(), dist.AllToAllOptions()
        deadline = time.monotonic() + seconds
        if not nccl:
            options.timeout = datetime.timedelta(seconds=seconds)
        work = (self.group if line is None else line).alltoall_base(target, source, received, sent, options)
        if poll is not None:
            self._attend(work, line or self.group, poll, deadline if nccl else None)
        try:
            # NCCL's own timed wait sleeps for a millisecond at a time, and ends the process when the time is up.
            while nccl and blocks and not work.is_completed():
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the exchange took more than {seconds:g} s on every rank")
            work.wait()
        except (RuntimeError, TimeoutError) as error:
            forget_places(self.group)
            self.lost = self._roll_call(deadline)
            if self.lost:
                raise silence(self.lost, seconds) from error
            raise

    def _attend(self, work: Any, line: Any, poll: Callable[[], None], deadline: float | None) -> None:
        """Returns when the work has ended, well or not. NCCL's has a `deadline` in place of a timed wait."""
        while deadline is None or time.monotonic() < deadline:
            ended = work.is_completed()
            if deadline is None:
                with contextlib.suppress(RuntimeError):
                    work.wait(_GLANCE)
                    return
            try:
                poll()  # also if it failed: a rank that has raised the same fault may have left
            except Exception:
                _left_waiting.append(line)
                forget_places(self.group)
                raise
            if ended:
                return

    def _roll_call(self, deadline: float) -> list[int]:
        """The ranks that do not report to the group's store. Neither gloo's errors nor NCCL's name a rank."""
        store, earliest = dist.PrefixStore(self.key, self.group.get_group_store()), time.monotonic() + _GRACE
        try:
            store.set(str(self.rank), "here")
            while absent := [rank for rank in range(self.world) if not store.check([str(rank)])]:
                if store.check(["lost"]) or time.monotonic() > (max(deadline, earliest) if absent[1:] else earliest):
                    break
                time.sleep(0.05)
            return [int(rank) for rank in store.compare_set("lost", "", " ".join(map(str, absent))).split()]
        except dist.DistError:  # without torchrun, the store lives and dies with the job's first process
            if 0 in (members := dist.get_process_group_ranks(self.group)):
                return [members.index(0)]
            raise


def _as_bytes(tensor: Tensor) -> Tensor:
    """[rows, bytes] of a contiguous tensor. Gloo refuses FP8 and some integers."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).view(len(tensor), row_bytes(tensor))
