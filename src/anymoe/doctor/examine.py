"""The examination from end to end, alone or as one rank of a job."""

import datetime
import os
from collections.abc import Callable

import torch
import torch.distributed as dist

from anymoe.doctor.machine import add_gpus, add_versions
from anymoe.doctor.network import add_network, merge
from anymoe.doctor.report import Report, summary
from anymoe.doctor.self_test import add_self_test


def examine(mebibytes: int, timeout: float, progress: Callable[[str], None]) -> Report:
    """Alone it tests every GPU. Under torchrun each rank tests its own, and leaves its process group open."""
    report = Report()
    add_versions(report)
    add_gpus(report)
    devices = [torch.device("cuda", gpu["index"]) for gpu in report.gpus] or [torch.device("cpu")]
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        for device in devices:
            add_self_test(report, device, progress)
        return report

    device = devices[int(os.environ.get("LOCAL_RANK", 0)) % len(devices)]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    add_self_test(report, device, progress)
    progress("measuring the network")
    try:  # twice the time, as a rank that has failed waits here for those that must first time out
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=2 * timeout))
        add_network(report, device, mebibytes, timeout)
        merge(report)
    except (RuntimeError, ValueError) as error:
        report.fault(
            f"the ranks cannot reach each other: {summary(error)}",
            "See that all have started, and that MASTER_ADDR and MASTER_PORT are open to them. Between machines, set "
            "GLOO_SOCKET_IFNAME to the interface that joins them.",
        )
        if dist.is_initialized():
            dist.destroy_process_group()
    return report
