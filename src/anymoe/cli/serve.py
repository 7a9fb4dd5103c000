"""`anymoe serve`."""

import re
import socket
from importlib.util import find_spec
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


@second_interrupt_kills()
def serve(
    model: Model,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Beyond loopback it needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="ANYMOE_API_KEY", help="The key that every client must send.")
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="The model's name in the API. By default MODEL.")
    ] = None,
    max_model_len: Annotated[
        int | None, typer.Option(min=2, help="The most tokens in a prompt and its answer. By default the model's.")
    ] = None,
    cache_tokens: Annotated[
        int | None, typer.Option(min=2, help="The tokens that the cache holds. By default all that fit the GPU.")
    ] = None,
    quantize: Quantize = None,
    adapters: Adapters = None,
    device_map: DeviceMap = None,
    trust_remote_code: TrustRemoteCode = False,
    cuda_graphs: CudaGraphs = True,
) -> None:
    """Serve one MoE model through OpenAI's API for chat and completions."""
    if not host.strip():  # an unset variable, which would mean every address
        raise typer.BadParameter("it is empty, but must be an address", param_hint="--host")
    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise typer.BadParameter("it must be printable ASCII with no spaces, and not empty", param_hint="--api-key")
    with one_line_errors():
        from anymoe.models.server import is_loopback

        if api_key is None and not is_loopback(host):
            raise ValueError(f"--host is {host}, which others can reach, so it needs --api-key or ANYMOE_API_KEY")
        if missing := [name for name in ("fastapi", "uvicorn", "pydantic", "llguidance") if not find_spec(name)]:
            raise ImportError(f"serve needs {', '.join(missing)}: in anymoe's clone, pip install '.[serve]'")
        try:  # before the model loads, which can take minutes
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise OSError(f"cannot listen on {host} port {port}: {error.strerror}") from error

        with listener:
            from anymoe.models.generate.source import Source
            from anymoe.models.server.app import build, run

            source = Source(model, quantize, adapters, device_map, trust_remote_code, cuda_graphs)
            server = build(
                source, name=served_model_name, key=api_key, context=max_model_len, cache_tokens=cache_tokens
            )
            shown = f"[{host}]" if ":" in host else host
            typer.echo(f"Serving {model} at http://{shown}:{listener.getsockname()[1]}/v1", err=True)
            run(server, listener)
