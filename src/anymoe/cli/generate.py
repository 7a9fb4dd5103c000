"""`anymoe generate`."""

from typing import Annotated

import typer


def generate(
    model: Annotated[str, typer.Argument(help="A Hugging Face hub name, or a folder.")],
    prompt: Annotated[str, typer.Argument(help="Sent as the user's turn if the model has a chat template.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 256,
) -> None:
    """Answer a prompt greedily with an MoE model, on the GPU when there is one."""
    if not prompt.strip():
        raise typer.BadParameter("it is empty, but must hold some text", param_hint="PROMPT")

    from anymoe.models.generation import answer

    try:
        timing = answer(model, prompt, max_new_tokens)
    except BrokenPipeError:  # the reader has left, as `head` does: typer ends quietly
        raise
    except (OSError, ValueError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from error
    typer.echo(
        f"{timing.tokens} token{'s' * (timing.tokens > 1)} on {timing.device}: "
        f"the first after {timing.first_token_seconds:.1f} s, then {timing.tokens_per_second:.1f} tokens/s",
        err=True,
    )
