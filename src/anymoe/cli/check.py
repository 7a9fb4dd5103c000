"""`anymoe check`."""

import functools
import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from anymoe.cli.options import one_line_errors

if TYPE_CHECKING:
    import torch

    from anymoe.shapes import Shape

_MODEL, _TOKENS = "deepseek-v3", 131_072


def check(
    code: Annotated[
        str | None,
        typer.Argument(
            metavar="FILE.py:FUNCTION",
            help="A function that takes a device and launches kernels, or a file that torch.compile wrote. "
            "Without one, anymoe's own kernels.",
        ),
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option("--target", "-t", help="An architecture (sm_120) or product (mi300x). Repeatable. Default: all."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help=f"A preset, or a folder with a config.json. Default: {_MODEL}.")
    ] = None,
    tokens: Annotated[int | None, typer.Option(min=1, help=f"Tokens in a batch. Default: {_TOKENS}.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Make warnings errors.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    timeout: Annotated[float, typer.Option(help="Seconds for the function, and for each compilation.")] = 120,
    overflow_only: Annotated[
        bool, typer.Option("--overflow-only", help="Skip the compiler, and look for overflow alone.")
    ] = False,
    value: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE.py:LINE=N", help="What the host reads there: N, or N,N,... Repeatable."),
    ] = None,
) -> None:
    """Find, without a GPU, what would break Triton kernels on one.

    Exits with 0 when everything compiles and fits, 1 on an error, and 2 when it could not check.
    """
    from rich.console import Console
    from rich.progress import Progress

    from anymoe.check.render import show
    from anymoe.check.runner import run_with_progress
    from anymoe.shapes import find_shape

    errors = Console(stderr=True)
    with one_line_errors(status=2):
        subject: Any = code
        if code is None:
            shape = find_shape(_MODEL if model is None else model)
            subject = functools.partial(launch_operators, shape, tokens or _TOKENS, "bfloat16")
        elif model is not None or tokens is not None:
            raise ValueError(f"--model and --tokens size anymoe's own kernels, and do not apply to {code}")
        values = dict(map(_given, value or []))
        with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
            task = bar.add_task("starting", total=1)
            report = run_with_progress(
                subject,
                target,
                strict,
                timeout,
                overflow_only,
                values,
                lambda name, done: bar.update(task, description=name, completed=done),
            )
    if as_json:
        typer.echo(report.to_json())
    else:
        if code is None:
            typer.echo(f"{model or _MODEL}, {tokens or _TOKENS:,} tokens, bfloat16")
        show(report, Console())
    raise typer.Exit(report.exit_code)


def _given(text: str) -> tuple[str, int | list[int]]:
    if not (match := re.fullmatch(r"(.+)=(-?\d+(?:,-?\d+)*)", text)):
        raise ValueError(f"--value is {text!r}, but must be FILE.py:LINE=N, or FILE.py:LINE=N,N,...")
    numbers = [int(number) for number in match[2].split(",")]
    return match[1], numbers if len(numbers) > 1 else numbers[0]


def launch_operators(shape: "Shape", tokens: int, dtype: str, device: "torch.device") -> None:
    """Runs every operator in the table, forward and backward. This is the function that the checker is given."""
    import torch

    from anymoe.catalog.operators import OPERATORS
    from anymoe.check import recording
    from anymoe.kernels.device import current_target

    for operator in OPERATORS.values():
        if reason := operator.refuses(current_target()):
            recording.refusals[operator.name] = reason
            continue
        results = operator.build(shape, tokens, getattr(torch, dtype), device)()
        if outputs := [x for x in (results if isinstance(results, tuple) else [results]) if x.requires_grad]:
            torch.autograd.backward(outputs, [torch.empty_like(x) for x in outputs])
