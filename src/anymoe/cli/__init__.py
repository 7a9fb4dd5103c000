"""The `anymoe` command. Each subcommand imports what it needs when it runs, which keeps `--help` quick."""

from typing import Annotated

import typer

from anymoe.cli.bench import bench
from anymoe.cli.check import check
from anymoe.cli.doctor import doctor
from anymoe.cli.export import export
from anymoe.cli.generate import generate
from anymoe.cli.serve import serve

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's tables cut the names of options short at 80 columns
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"anymoe {version('anymoe')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Mixture-of-Experts kernels and layers for PyTorch."""


app.command()(generate)
app.command()(serve)
app.command()(export)
app.command()(bench)
app.command()(check)
app.command()(doctor)
