"""`anymoe doctor`."""

from typing import Annotated

import typer


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    mib: Annotated[int, typer.Option(min=1, max=4096, help="MiB on each rank for the bandwidth tests.")] = 64,
    timeout: Annotated[float, typer.Option(min=1, max=86_400, help="Seconds to wait for another rank.")] = 120,
) -> None:
    """Test this machine, and under torchrun the links between ranks. Says what to do about each fault.

    Exits with 1 if it finds a fault.
    """
    import torch.distributed as dist
    from rich.console import Console

    from anymoe.doctor.examine import examine

    with Console(stderr=True).status("starting") as status:
        report = examine(mib, timeout, status.update)
    if not dist.is_initialized() or dist.get_rank() == 0:  # ranks that could not meet each speak for themselves
        typer.echo(report.to_json() if as_json else str(report))
    if dist.is_initialized():
        dist.barrier()  # torchrun ends every rank as soon as one exits with 1
        dist.destroy_process_group()
    raise typer.Exit(0 if report.ok else 1)
