"""`anymoe bench`."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from anymoe.bench.measure import Result

_DECODED_TOKENS = (1, 16, 64)
_LABELS = {
    "forward_ms": "forward, ms",
    "step_ms": "step, ms",
    "kept_mib": "kept for backward, MiB",
    "peak_mib": "peak of a step, MiB",
    "decode_ms": "decode, ms",
}


def bench(
    model: Annotated[str, typer.Option(help="A preset, or a folder with a config.json.")] = "qwen3-30b",
    tokens: Annotated[int | None, typer.Option(min=1, help="Default: 16384 on a GPU, 64 on the CPU.")] = None,
    hidden: Annotated[int | None, typer.Option(min=1, help="Replaces the model's.")] = None,
    intermediate: Annotated[int | None, typer.Option(min=1, help="Replaces the model's.")] = None,
    experts: Annotated[int | None, typer.Option(min=1, help="Replaces the model's.")] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Replaces the model's.")] = None,
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16",
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Time the experts here, beside PyTorch's grouped_mm.

    It times the forward pass, the training step and decoding. Results are compared first: exits with 1 if they differ.
    """
    from anymoe.shapes import find_shape

    try:
        shape = find_shape(model)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--model") from error
    sizes = {"hidden": hidden, "intermediate": intermediate, "experts": experts, "top_k": top_k}
    sizes = {name: size or getattr(shape, name) for name, size in sizes.items()}
    shape = dataclasses.replace(shape, **sizes)  # type: ignore[arg-type]
    if shape.top_k > shape.experts:
        raise typer.BadParameter(f"it is {shape.top_k}, but there are {shape.experts} experts", param_hint="--top-k")

    import torch

    from anymoe.bench.baseline import pytorch_experts
    from anymoe.bench.measure import compare_decoding, compare_training, describe
    from anymoe.catalog.operators import OPERATORS
    from anymoe.ops.experts.api import experts as ours

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokens = tokens or (64 if device.type == "cpu" else 16_384)
    both = {"anymoe": ours, "grouped_mm": pytorch_experts}
    plan = [("experts", compare_training, tokens), *(("experts_prefill", compare_decoding, n) for n in _DECODED_TOKENS)]
    runs = []
    try:
        for operator, compare, count in plan:
            stage = "training" if compare is compare_training else "decoding"
            typer.echo(f"Timing {stage} on {device}, tokens: {count}", err=True)
            runs.append((count, compare(both, OPERATORS[operator].build(shape, count, getattr(torch, dtype), device))))
    except (RuntimeError, ValueError) as error:
        typer.echo(f"error: {str(error).splitlines()[0]}", err=True)
        raise typer.Exit(2) from error

    setting = {**describe(device), "dtype": dtype, **sizes}
    if as_json:
        rows = [
            {"tokens": count, "implementation": name, **result.figures, "failure": result.failure}
            for count, results in runs
            for name, result in results.items()
        ]
        typer.echo(json.dumps({**setting, "results": rows}, indent=2))
    else:
        _show(setting, runs)
    raise typer.Exit(0 if all(result.agrees for _, results in runs for result in results.values()) else 1)


def _show(setting: dict[str, Any], runs: list[tuple[int, dict[str, "Result"]]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table("", *(Column(name, justify="right") for name in ("tokens", "anymoe", "grouped_mm", "ratio")))
    for count, results in runs:
        for figure, mine in results["anymoe"].figures.items():
            theirs = results["grouped_mm"].figures.get(figure)
            digits = 3 if figure.endswith("_ms") else 0
            other = ("-", "-") if theirs is None else (f"{theirs:.{digits}f}", f"{theirs / mine:.2f}x")
            table.add_row(_LABELS[figure], str(count), f"{mine:.{digits}f}", *other)
    typer.echo("; ".join(f"{name} {value}" for name, value in setting.items()))
    Console().print(table)
    for failure in dict.fromkeys(results["grouped_mm"].failure for _, results in runs):
        if failure:
            typer.echo(f"grouped_mm was not timed: {failure}")
