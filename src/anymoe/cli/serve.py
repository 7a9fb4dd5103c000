"""`anymoe serve`."""

import socket
from importlib.util import find_spec
from typing import Annotated

import typer

from anymoe.cli.options import Adapters, CudaGraphs, DeviceMap, Model, Quantize, TrustRemoteCode, one_line_errors


def serve(
    model: Model,
    host: Annotated[str, typer.Option(help="The address to listen on. There is no authentication.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    quantize: Quantize = None,
    adapters: Adapters = None,
    device_map: DeviceMap = None,
    trust_remote_code: TrustRemoteCode = False,
    cuda_graphs: CudaGraphs = True,
) -> None:
    """Serve one MoE model through OpenAI's chat completions API."""
    if not host.strip():  # an unset variable, which would mean every address
        raise typer.BadParameter("it is empty, but must be an address", param_hint="--host")
    with one_line_errors():
        if missing := [name for name in ("fastapi", "uvicorn", "openai", "pydantic") if not find_spec(name)]:
            raise ImportError(f"serve needs {', '.join(missing)}: in anymoe's clone, pip install '.[serve]'")
        try:  # before the model loads, which can take minutes
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise OSError(f"cannot listen on {host} port {port}: {error.strerror}") from error

        with listener:
            from anymoe.models.generate.source import Source
            from anymoe.models.server.app import build

            source = Source(model, quantize, adapters, device_map, trust_remote_code, cuda_graphs)
            server, shown = build(source), f"[{host}]" if ":" in host else host
            typer.echo(f"Serving {model} at http://{shown}:{listener.getsockname()[1]}/v1", err=True)
            server.run(sockets=[listener])
