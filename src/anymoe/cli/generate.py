"""`anymoe generate`."""

import math
from typing import Annotated

import typer

from anymoe.cli.options import (
    Adapters,
    CudaGraphs,
    DeviceMap,
    Model,
    Quantize,
    TrustRemoteCode,
    one_line_errors,
    second_interrupt_kills,
)


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"it is {value}, but must be finite")
    return value


def _text(value: str | None) -> str | None:
    if value is not None and any("\ud800" <= character <= "\udfff" for character in value):
        raise typer.BadParameter("it holds bytes that are not UTF-8, but must be text")
    return value


@second_interrupt_kills()
def generate(
    model: Model,
    prompt: Annotated[
        str, typer.Argument(callback=_text, help="Sent as the user's turn if the model has a chat template.")
    ],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 256,
    system: Annotated[str | None, typer.Option(callback=_text, help="The system's turn, before the prompt.")] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, callback=_finite, help="Sample at this temperature. 0 is greedy.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(min=0, help="Sample from this many best tokens. 0 is all.")] = None,
    top_p: Annotated[
        float | None,
        typer.Option(min=0, max=1, callback=_finite, help="Sample from the best tokens that add up to this chance."),
    ] = None,
    min_p: Annotated[
        float | None,
        typer.Option(min=0, max=1, callback=_finite, help="Sample from tokens with this share of the best's chance."),
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option(min=0.01, max=100, callback=_finite, help="Above 1, discourage tokens already seen.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Make sampling repeatable.")] = None,
    quantize: Quantize = None,
    adapters: Adapters = None,
    device_map: DeviceMap = None,
    trust_remote_code: TrustRemoteCode = False,
    cuda_graphs: CudaGraphs = True,
) -> None:
    """Answer a prompt with an MoE model.

    Decoding is greedy unless an option asks for sampling. Under torchrun, the experts are sharded.
    """
    if not prompt.strip():
        raise typer.BadParameter("it is empty, but must hold some text", param_hint="PROMPT")

    from anymoe.models.generate.job import Sampling
    from anymoe.models.generate.prompt import answer
    from anymoe.models.generate.source import Source

    source = Source(model, quantize, adapters, device_map, trust_remote_code, cuda_graphs)
    sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty)
    with one_line_errors():
        timing = answer(source, prompt, max_new_tokens, sampling, system=system, seed=seed)
    if timing is not None:
        typer.echo(
            f"{timing.tokens} token{'s' * (timing.tokens > 1)} on {timing.device}: "
            f"the first after {timing.first_token_seconds:.1f} s, then {timing.tokens_per_second:.1f} tokens/s",
            err=True,
        )
