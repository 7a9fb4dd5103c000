"""Under torchrun: the transport that the ranks get, and how fast they exchange data."""

import datetime
import os
import socket
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anymoe.doctor.report import Report, summary
from anymoe.parallel.agreement import gather
from anymoe.parallel.exchange import AllToAllV

_WIDTH, _REPEATS = 1024, 5
_CPU = torch.device("cpu")
_LOCAL = "These copies stay within one GPU or one host's memory: their speed is not an interconnect's."
_REMEDIES = {
    "nccl": "Run again with NCCL_DEBUG=INFO. If it hangs within one machine, try NCCL_P2P_DISABLE=1; if that helps, "
    "turn off PCIe ACS or the IOMMU. Between machines, set NCCL_SOCKET_IFNAME to the interface that joins them.",
    "gloo": "Read the other ranks' output. Between machines, set GLOO_SOCKET_IFNAME to the interface that joins them.",
}


def add_network(report: Report, device: torch.device, mebibytes: int, timeout: float) -> None:
    """The default group is gloo's, so that the ranks can still report when NCCL is what fails."""
    uuid = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    hosts, uuids, versions = zip(*gather(_world(), _CPU, (socket.gethostname(), uuid, report.versions)), strict=True)
    for rank, theirs in enumerate(versions):
        for name in (name for name, version in theirs.items() if version != versions[0][name]):
            problem = f"{name} is {versions[0][name]} on rank 0 and {theirs[name]} on rank {rank}"
            (report.fault if name in ("anymoe", "torch") else report.warn)(
                problem, "Install the same on every machine."
            )
    if None in uuids and any(uuids):
        report.fault(f"rank {uuids.index(None)} has no GPU, but others have", "Run `anymoe doctor` on its machine.")
        device = _CPU
    world, shared = len(hosts), device.type == "cuda" and len(set(uuids)) < len(uuids)
    if shared:
        report.warn("several ranks share a GPU, which NCCL refuses", "Start at most one rank for each GPU.")
    backend = "nccl" if device.type == "cuda" and not shared else "gloo"
    local = world == 1 or shared or (backend == "gloo" and len(set(hosts)) == 1)
    job: dict[str, Any] = {"ranks": world, "machines": len(set(hosts)), "backend": backend}
    job |= {"transport": None, "reason": None, "gb_per_s": {}}
    job["note"] = _LOCAL if local else None
    report.distributed = job

    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"  # at a time-out, abort the call but not the process
    warnings.filterwarnings("ignore", ".*_tensor` is deprecated")  # PyTorch 2.11 lacks the newer names
    rows, name = max(1, mebibytes * 2**20 // (4 * _WIDTH * world)), "the set-up"
    try:
        group = dist.new_group(backend=backend, timeout=datetime.timedelta(seconds=timeout))
        for name, (work, expected) in _collectives(group, rows, device).items():
            job["gb_per_s"][name] = _speed(work, expected, 4 * _WIDTH * rows * world, group)
        name = "the exchange"
        exchange = AllToAllV(
            group, max_rows=rows * world, width=_WIDTH, dtype=torch.float32, device=device, timeout=timeout
        )
        job["transport"], job["reason"] = exchange.transport, exchange.reason
        x, expected = _tagged(group, rows, device)
        splits = torch.full((world,), rows, device=device)
        job["gb_per_s"]["exchange"] = _speed(torch.no_grad()(lambda: exchange(x, splits)[0]), expected, x.nbytes, group)
        exchange.check()
    except Exception as error:
        report.fault(f"{name} over {backend} failed: {summary(error)}", _REMEDIES[backend])


def merge(report: Report) -> None:
    """Gives every rank all ranks' self-tests and findings. What not all ranks found is said with its rank."""
    everyone = gather(_world(), _CPU, (report.self_test, report.findings))
    report.self_test = {
        f"rank {r}, {device}": found[device] for r, (found, _) in enumerate(everyone) for device in found
    }
    report.findings = []
    for finding in dict.fromkeys(finding for _, findings in everyone for finding in findings):
        finders = [str(rank) for rank, (_, findings) in enumerate(everyone) if finding in findings]
        where = "" if len(finders) == len(everyone) else f"on rank {', '.join(finders)}, "
        (report.fault if finding.severity == "fault" else report.warn)(where + finding.problem, finding.remedy)


def _world() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _tagged(group: dist.ProcessGroup, rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """An all-to-all's input, with `rows` rows for each rank, and its right result."""
    world, rank = group.size(), group.rank()
    others = torch.arange(world, dtype=torch.float32, device=device).repeat_interleave(rows)[:, None]
    return (rank * world + others).repeat(1, _WIDTH), others * world + rank


def _collectives(
    group: dist.ProcessGroup, rows: int, device: torch.device
) -> dict[str, tuple[Callable[[], Tensor], Tensor]]:
    """Each one's call, which returns its result, and what that must be."""
    world, rank = group.size(), group.rank()
    x, transposed = _tagged(group, rows, device)
    whole, part, largest = torch.empty_like(x), torch.empty_like(x[:rows]), x.clone()
    last, biggest = x[:, :1] + (world - 1 - rank) * world, dist.ReduceOp.MAX  # a sum in place would grow at each call

    def call(function: Callable[..., Any], result: Tensor, *arguments: Any) -> Callable[[], Tensor]:
        return lambda: (function(result, *arguments, group=group), result)[1]

    return {
        "all-to-all": (call(dist.all_to_all_single, whole, x), transposed),
        "all-reduce": (call(dist.all_reduce, largest, biggest), last),
        "all-gather": (call(dist.all_gather_into_tensor, whole, x[:rows]), transposed - rank),
        "reduce-scatter": (call(dist.reduce_scatter_tensor, part, x, biggest), last[rank * rows]),
    }


def _speed(work: Callable[[], Tensor], expected: Tensor, size: int, group: dist.ProcessGroup) -> float:
    """GB/s on the slowest rank. All ranks raise if one gets a wrong result."""
    device = expected.device
    right = bool((work() == expected).all())  # the first call also connects the ranks
    dist.all_reduce(torch.zeros(1, device=device), group=group)
    torch.get_device_module(device).synchronize(device)
    start = time.perf_counter()
    for _ in range(_REPEATS):
        work()
    torch.get_device_module(device).synchronize(device)
    seconds, rights = zip(*gather(group, device, (time.perf_counter() - start, right)), strict=True)
    if not all(rights):
        raise ArithmeticError(f"rank {rights.index(False)} got a wrong result")
    return size * _REPEATS / max(seconds) / 1e9
