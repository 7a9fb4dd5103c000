"""The `anymoe` command. Each subcommand imports what it needs when it runs, which keeps `--help` quick."""

import typer

from anymoe.cli.bench import bench
from anymoe.cli.check import check
from anymoe.cli.doctor import doctor
from anymoe.cli.generate import generate
from anymoe.cli.serve import serve

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Mixture-of-Experts kernels and layers for PyTorch."""


app.command()(generate)
app.command()(serve)
app.command()(bench)
app.command()(check)
app.command()(doctor)
