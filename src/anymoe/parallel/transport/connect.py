"""Sets up the peer transport, on every rank or on none: ranks compare notes after each step that can fail."""

import contextlib
import dataclasses
import datetime
import os
import socket
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from anymoe.parallel.agreement import gather
from anymoe.parallel.transport.collective import Collective
from anymoe.parallel.transport.headers import Settings
from anymoe.private.torch import map_symmetric, symmetric_buffer

if TYPE_CHECKING:  # it imports Triton
    from anymoe.parallel.transport.peer import Peer

_T = TypeVar("_T")
_MAPPING_SECONDS, _TRIAL_SECONDS, _TRIAL_ROWS = 60.0, 20.0, 2
_MOST_RANKS = 64  # the handshake holds the whole matrix of splits in one program


class Unavailable(Exception):
    """Why the peer transport cannot work. All ranks raise it together."""


def connect(collective: Collective) -> "Peer":
    """The transport, once its kernels have moved rows between all ranks."""
    group, settings, device = collective.group, collective.settings, collective.device

    def together(step: Callable[[], _T]) -> _T:
        failure = None
        try:
            with torch.accelerator.device_index(device.index), torch.inference_mode(False), torch.no_grad():
                result = step()
        except Exception as error:  # whatever it is, the other ranks must hear of it
            text = " ".join(str(error).split())[:300]
            text = text if isinstance(error, Unavailable) else f"{type(error).__name__}: {text}"
            failure = isinstance(error, TimeoutError), text  # a time-out is the echo of a failure elsewhere
        failures = gather(group, device, failure)
        if failed := sorted((found[0], rank, found[1]) for rank, found in enumerate(failures) if found):
            _, rank, text = failed[0]
            raise Unavailable(text if failures.count(failures[0]) == len(failures) else f"on rank {rank}, {text}")
        return result

    world = group.size()
    uuid = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    places = gather(group, device, (socket.gethostname(), uuid))
    together(lambda: _require(settings, device, places))

    from anymoe.kernels.exchange.buffers import offset_of
    from anymoe.parallel.transport.board import Board
    from anymoe.parallel.transport.peer import Peer

    # The trial needs rows for all ranks, however few the user does.
    trial = dataclasses.replace(settings, max_rows=_TRIAL_ROWS * world, timeout=_TRIAL_SECONDS)
    head = offset_of(world, 0, 0)
    size = offset_of(world, max(settings.max_rows or 0, _TRIAL_ROWS * world), settings.row_bytes) if world > 1 else head
    with contextlib.ExitStack() as undo:
        store: Any = group.get_group_store()  # where the others would wait for minutes if one rank failed to map
        undo.callback(store.set_timeout, store.timeout)
        store.set_timeout(datetime.timedelta(seconds=_MAPPING_SECONDS))

        def share(size: int, head: int) -> tuple[Tensor, list[int], object]:
            buffer, path = together(lambda: _allocate(size, head, device, world, undo))
            paths = gather(group, device, path)
            return buffer, *together(lambda: _map(buffer, group, paths))

        shared = share(size, head)
        peer, boards = together(lambda: Peer(collective, trial, *shared)), collective.places.boards
        if not all(gather(group, device, device in boards)):
            board = share(head, head)  # the first rank's serves all
            boards[device] = together(lambda: Board(board[1][0], board, group.rank(), device))
    together(lambda: _rehearse(peer))
    together(lambda: probe(peer))
    peer.settings, peer.board = settings, boards[device]
    peer.buffers.state[3] = peer.board.address
    peer.board.peers.add(peer)
    peer.buffers = peer.buffers._replace(max_rows=settings.max_rows or 0)
    return peer


def _require(settings: Settings, device: torch.device, places: list[tuple[str, str | None]]) -> None:
    """A kernel that touches memory out of its reach ends the process, so what can be asked is asked first."""
    if device.type != "cuda" and not (device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        raise Unavailable(f"the device is {device.type}, and the peer kernels need a GPU")
    if settings.max_rows is None:
        raise Unavailable("max_rows is None, and the peer kernels need a buffer of a fixed size")
    if (machines := len({host for host, _ in places})) > 1:
        raise Unavailable(f"the ranks are on {machines} machines")
    if len(places) > _MOST_RANKS:
        raise Unavailable(f"there are {len(places)} ranks, and the peer kernels take at most {_MOST_RANKS}")
    taken = {uuid for _, uuid in places}
    for other in range(torch.cuda.device_count()) if device.type == "cuda" else ():
        needed = other != device.index and str(torch.cuda.get_device_properties(other).uuid) in taken
        if needed and not torch.cuda.can_device_access_peer(device, other):
            raise Unavailable(f"GPU {device.index} has no peer access to GPU {other}")
    import anymoe.parallel.transport.peer  # noqa: F401


def _allocate(
    size: int, head: int, device: torch.device, world: int, files: contextlib.ExitStack
) -> tuple[Tensor, str]:
    """This rank's buffer and, in the interpreter, the file behind it."""
    path = ""
    if world == 1:
        buffer = torch.empty(size, dtype=torch.uint8, device=device)
    elif device.type == "cuda":
        buffer = symmetric_buffer(size, device)
    else:
        path = files.enter_context(tempfile.NamedTemporaryFile(prefix="anymoe")).name  # noqa: SIM115
        buffer = torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device=device)
    buffer[:head].zero_()
    if buffer.is_cuda:
        torch.cuda.synchronize(device)
    return buffer, path


def _map(buffer: Tensor, group: dist.ProcessGroup, paths: list[str]) -> tuple[list[int], object]:
    """Every rank's buffer as an address in this process, and what keeps those valid."""
    if group.size() == 1:
        return [buffer.data_ptr()], None
    if buffer.is_cuda:
        return map_symmetric(buffer, group)
    views = [torch.from_file(path, shared=True, size=len(buffer), dtype=torch.uint8, device="cpu") for path in paths]
    return [view.data_ptr() for view in views], views


def _tagged(peer: "Peer", sources: Tensor, targets: Tensor) -> Tensor:
    """Rows of bytes that tell where they come from and go to."""
    tags = (16 * sources + targets).repeat_interleave(_TRIAL_ROWS)
    width = peer.settings.width * peer.settings.dtype.itemsize
    rows = 1 + (tags[:, None] + torch.arange(width, device=peer.device)) % 251
    return rows.to(torch.uint8).view(peer.settings.dtype)


def _rehearse(peer: "Peer") -> None:
    """Compiles and loads the trial's kernels, so that its time-out can be short. After a fault they wait for nobody."""
    peer.buffers.state[1] = 1
    _round_trip(peer)
    peer.buffers.state[1] = 0
    peer.check()


def _round_trip(peer: "Peer") -> bool:
    everyone = torch.arange(peer.buffers.world, device=peer.device)
    me = torch.full_like(everyone, peer.buffers.rank)
    x, expected = _tagged(peer, me, everyone), _tagged(peer, everyone, me)
    out, splits = peer.move([x], torch.full_like(everyone, _TRIAL_ROWS), len(x), False, False, 0)
    back, _ = peer.move([out], splits, len(x), True, False, 0)
    peer.check()
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in ((out, expected), (back, x)))


def probe(peer: "Peer") -> None:
    """Sends rows to every rank and back, which writes to and reads from every buffer."""
    if not _round_trip(peer):
        raise Unavailable("the rows of a trial exchange arrived damaged")
