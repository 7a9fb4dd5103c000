"""`anymoe doctor`."""

import os
import time
from pathlib import Path
from typing import Annotated

import typer

from anymoe.cli.options import one_line_errors


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    mib: Annotated[int, typer.Option(min=1, max=4096, help="MiB on each rank for the bandwidth tests.")] = 64,
    timeout: Annotated[float, typer.Option(min=1, max=86_400, help="Seconds to wait for another rank.")] = 120,
    file: Annotated[
        Path | None,
        typer.Option(
            "--report", dir_okay=False, help="Also time every operator, try other tiles, and write a report to send in."
        ),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="End the report within a minute.")] = False,
    jobs: Annotated[
        int | None, typer.Option(min=1, max=64, help="The report's processes. Default: as cores and memory allow.")
    ] = None,
) -> None:
    """Test this machine, and under torchrun the links between ranks. Says what to do about each fault.

    Exits with 1 if it finds a fault.
    """
    start = time.monotonic()
    if file is None and (quick or jobs):
        raise typer.BadParameter("--quick and --jobs need it", param_hint="--report")
    if file is not None and {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        raise typer.BadParameter("it times one GPU, so run it without torchrun", param_hint="--report")

    import torch.distributed as dist
    from rich.console import Console

    from anymoe.doctor.examine import examine

    with Console(stderr=True).status("starting") as status:
        if file is None:
            report = examine(mib, timeout, status.update)
        else:
            from anymoe.doctor.survey import FULL, QUICK, Survey

            with one_line_errors(status=2):
                report = Survey(file, QUICK if quick else FULL, start, status.update).run(jobs)
    if not dist.is_initialized() or dist.get_rank() == 0:  # ranks that could not meet each speak for themselves
        typer.echo(report.to_json() if as_json else str(report))
    if file is not None:
        typer.echo(f"Wrote {file}.", err=True)
    if dist.is_initialized():
        dist.barrier()  # torchrun ends every rank as soon as one exits with 1
        dist.destroy_process_group()
    raise typer.Exit(0 if report.ok else 1)
