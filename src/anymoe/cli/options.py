"""What the commands share."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from os import environ
from pathlib import Path
from typing import Annotated, Literal

import typer

Model = Annotated[str, typer.Argument(help="A Hugging Face hub name, or a folder.")]
Format = Literal["nvfp4", "mxfp4", "int4", "fp8_block", "mxfp8"]
Quantize = Annotated[Format | None, typer.Option(help="Pack a 16-bit model's experts while it loads.")]
Adapters = Annotated[
    Path | None,
    typer.Option(exists=True, help="A LoRA folder of PEFT's, or a file that anymoe.nn.save_adapters wrote."),
]
DeviceMap = Annotated[
    str | None,
    typer.Option(help="auto spreads the layers over all GPUs; or cpu, cuda:1 and so on. By default the first GPU."),
]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own Python code.")]
CudaGraphs = Annotated[bool, typer.Option(help="On a GPU, decode in CUDA graphs where the model allows.")]


@contextmanager
def one_line_errors(status: int = 1) -> Iterator[None]:
    """A fault in what the user gave or installed is a line on stderr, and this exit status."""
    try:
        yield
    except BrokenPipeError:  # the reader has left, as `head` does: typer ends quietly
        raise
    except (OSError, ValueError, MemoryError, ImportError) as error:
        rank = f" on rank {environ['RANK']}" if "TORCHELASTIC_RUN_ID" in environ else ""
        typer.echo(f"error{rank}: {error}", err=True)
        raise typer.Exit(status) from error


@contextmanager
def second_interrupt_kills() -> Iterator[None]:
    """Python would raise a second Ctrl-C wherever the first is clearing up, and print a traceback from there."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a shell's background job ignores it
        signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)
