"""The routes."""

import asyncio
import gc
import json
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from types import FrameType
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException

from anymoe.models.generate.runner import open_runner
from anymoe.models.generate.source import Source, advice_on_memory, context_length
from anymoe.models.server.choices import Choice
from anymoe.models.server.engine import Busy, Engine, Stream
from anymoe.models.server.guard import admit, read
from anymoe.models.server.prepare import Order, Preparer
from anymoe.models.server.replies import Reply, describe

_GRACE = 5  # seconds


def build(
    source: Source,
    *,
    name: str | None = None,
    key: str | None = None,
    context: int | None = None,
    cache_tokens: int | None = None,
) -> uvicorn.Server:
    """Load the model, and return a server that is yet to run. With no key, give it a socket on loopback only."""
    config = source.config()
    if (most := context_length(config)) and context and context > most:
        raise ValueError(f"--max-model-len is {context}, but must be at most the model's context of {most}")
    tokenizer, size = source.tokenizer(), config.get_text_config(decoder=True).vocab_size
    model = source.model(tokenizer)
    with advice_on_memory():
        runner = open_runner(model, context or most, serving=True, graphs=source.graphs, cache_tokens=cache_tokens)
    engine = Engine(runner, frozenset(model.generation_config.eos_token_id or ()))
    return serve(engine, Preparer(name or source.name, tokenizer, context or most, size, engine.ends), key)


def serve(engine: Engine, preparer: Preparer, key: str | None) -> uvicorn.Server:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        engine.start()
        try:
            yield
        finally:
            await engine.close()

    async def guard(request: Request) -> None:
        admit(request, key)

    app = FastAPI(openapi_url=None, redirect_slashes=False, lifespan=lifespan, dependencies=[Depends(guard)])
    for kind in (HTTPException, ValueError, MemoryError, RuntimeError, Busy):
        app.add_exception_handler(kind, _refuse)
    model = {"id": preparer.name, "object": "model", "created": int(time.time()), "owned_by": ""}
    model["max_model_len"] = preparer.context
    watchers: set[asyncio.Task[None]] = set()  # the event loop keeps no task alive

    async def answer(request: Request, prepare: Callable[[bytes], Order]) -> Response:
        order = await asyncio.to_thread(prepare, await read(request))
        streams = engine.submit(order.jobs)
        watchers.add(watcher := asyncio.create_task(_cancel_at_hang_up(request, streams)))
        watcher.add_done_callback(watchers.discard)
        choices = [Choice(order, *numbered, preparer.vocabulary, engine.ends) for numbered in enumerate(streams)]
        reply = Reply(order.request, choices, preparer.name, preparer.vocabulary)
        if order.request.stream:
            return StreamingResponse(reply.events(), media_type="text/event-stream")
        return Response(await reply.whole(), media_type="application/json")

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, preparer.chat)

    @app.post("/v1/completions")
    async def completion(request: Request) -> Response:
        return await answer(request, preparer.completion)

    @app.get("/v1/models")
    async def models() -> Any:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Any:
        preparer.check_model(name)
        return model

    @app.get("/health")
    async def health() -> Any:
        if engine.fault:
            raise HTTPException(503, "the engine has stopped, and needs a restart")
        return {"status": "ok"}

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            """At a second Ctrl-C uvicorn would cancel every task, with a traceback for each."""
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            super().handle_exit(sig, frame)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            """Answers that outlast the grace end with an error, where uvicorn would cut them off."""
            asyncio.get_running_loop().call_later(_GRACE, engine.interrupt)
            await super().shutdown(sockets)

    return Server(uvicorn.Config(app, ws="none", log_level="warning", timeout_graceful_shutdown=_GRACE + 2))


def run(server: uvicorn.Server, listener: socket.socket) -> None:
    """Until a signal ends it. It takes the process for its own."""
    gc.freeze()  # a full collection would walk the whole model, and stall every answer
    sys.setswitchinterval(5e-4)  # the engine's thread must not wait long for the routes' to let go
    server.run(sockets=[listener])


async def _cancel_at_hang_up(request: Request, streams: list[Stream]) -> None:
    """Once the body is read, the next message tells that the client has left or that the reply is complete."""
    try:
        await request.receive()
    finally:
        for stream in streams:
            stream.cancel()


async def _refuse(request: Request, error: Exception) -> Response:
    if type(error) is HTTPException and error.status_code == 404:
        routes = ", ".join(route.path_format for route in request.app.routes)
        error.detail = f"the route is {request.scope['path']!r}, but this server has only {routes}"
    status, body = describe(error)
    return Response(json.dumps(body), status, media_type="application/json")
