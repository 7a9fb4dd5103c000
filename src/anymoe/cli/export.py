"""`anymoe export`."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from anymoe.cli.options import Adapters, Format, Model, TrustRemoteCode, one_line_errors


def export(
    model: Model,
    out: Annotated[Path, typer.Argument(help="The folder to write.")],
    adapters: Adapters = None,
    quantize: Annotated[Format | None, typer.Option(help="Pack the routed experts. By default, decode all.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model that OUT holds.")] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write a model for vLLM, SGLang or anymoe, with its adapters merged.

    It reads and writes one layer at a time, so the model need not fit in memory.
    """
    from anymoe.models.export.convert import convert

    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that it clears up
    try:
        with one_line_errors():
            notes = convert(model, out, adapters, quantize, overwrite, trust_remote_code)
    finally:
        signal.signal(signal.SIGTERM, usual)
    typer.echo("\n".join(notes))
