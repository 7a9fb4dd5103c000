"""transformers' server for one model, with every request checked before its handler sees it."""

import asyncio
import inspect
import json
import uuid
from typing import Any

import uvicorn
from fastapi import Request
from fastapi.responses import JSONResponse
from jinja2 import TemplateError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from anymoe.models.generate.source import Source, context_length, room_after
from anymoe.models.private import serving
from anymoe.models.server.engine import CONNECTED, SETTINGS, SPAWNS, Loader
from anymoe.models.server.replies import finish_reply, finish_stream
from anymoe.models.server.requests import Chat, parse

MAX_BYTES = 8 << 20
_UNLIMITED = 4096  # an answer's tokens, when neither the request nor the model names a limit
_PASSED = {"stop", "seed", "logit_bias", "temperature", "top_k", "top_p", "min_p"}
_PASSED |= {"repetition_penalty", "frequency_penalty", "presence_penalty"}


def build(source: Source) -> uvicorn.Server:
    """Load the model, and return a server that is yet to run."""
    checker, state = _Checker(source), serving().GenerationState()
    manager = _start(source, state)
    handler, build_server = serving().ChatCompletionHandler(manager, state), serving().build_server
    parts = {"model_manager": manager, "chat_handler": handler, "generation_state": state}
    app = build_server(**{name: parts.get(name) for name in inspect.signature(build_server).parameters})
    # Its other routes load and unload models, or take input that we have not checked.
    app.router.routes[:] = [route for route in app.routes if getattr(route, "path", "") in ("/v1/models", "/health")]
    app.add_exception_handler(HTTPException, _refuse)
    app.add_exception_handler(ValueError, _refuse)

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Any:
        chat, key = parse(await _read(request)), request.scope[SETTINGS]
        body = await asyncio.to_thread(checker.body, chat, key)
        hang_up = asyncio.ensure_future(request.receive())
        hang_up.add_done_callback(lambda task: None if task.cancelled() else CONNECTED.discard(key))
        try:
            response: Any = await handler.handle_request(body, f"chatcmpl-{key}")
        finally:
            hang_up.cancel()
        if not chat.stream:
            return JSONResponse(finish_reply(response.body, chat.stop or []))
        response.body_iterator = finish_stream(response.body_iterator, chat.stop or [])
        return response

    async def tracked(scope: Any, receive: Any, send: Any) -> None:
        CONNECTED.add(key := uuid.uuid4().hex)
        try:
            await app(scope | {SETTINGS: key}, receive, send)
        finally:
            CONNECTED.discard(key)

    return uvicorn.Server(uvicorn.Config(tracked, ws="none", log_level="warning", timeout_graceful_shutdown=5))


def _start(source: Source, state: Any) -> Any:
    if not SPAWNS:
        return Loader(source, force_model=source.name)
    try:
        manager = serving().ModelManager(Loader(source), state, force_model=source.name)
    except RuntimeError as error:  # what the model's process makes of any error
        raise OSError(error) from error
    manager.get_engine(source.name).model_id = source.name  # replies would add a revision to it
    return manager


class _Checker:
    def __init__(self, source: Source) -> None:
        config = source.config()
        self.name, self.tokenizer = source.name, source.tokenizer()
        self.context, self.vocabulary = context_length(config), config.get_text_config(decoder=True).vocab_size
        if not self.tokenizer.chat_template:
            raise ValueError(f"{source.name} has no chat template, but needs one to be served; try anymoe generate")
        self.tokenizer("")  # a first call changes its settings, which threads must not do at once

    def body(self, chat: Chat, key: str) -> dict[str, Any]:
        """What transformers' handler gets."""
        if chat.model not in (None, self.name):
            raise HTTPException(404, f"model is {chat.model!r}, but this server has only {self.name!r}")
        if (token := max(chat.logit_bias or [0])) >= self.vocabulary:
            raise ValueError(f"logit_bias names token {token}, but the model has {self.vocabulary}")
        prompt = chat.prompt()
        length = self._count(**prompt)
        room = room_after(length, self.context)
        wanted = chat.max_completion_tokens or chat.max_tokens or room or _UNLIMITED
        if room is not None and wanted > room:
            raise ValueError(
                f"the prompt has {length} tokens and max_tokens is {wanted}, "
                f"but together they must fit the model's context of {self.context}"
            )
        settings = chat.model_dump(include=_PASSED, exclude_none=True) | {"max_new_tokens": wanted, "request": key}
        stream = chat.model_dump(include={"stream", "stream_options"}, exclude_none=True)
        return prompt | stream | {"max_tokens": wanted, "generation_config": json.dumps({SETTINGS: settings})}

    def _count(self, messages: list[Any], tools: Any, chat_template_kwargs: dict[str, Any]) -> int:
        turns = serving().ChatCompletionHandler.get_processor_inputs_from_messages(messages, serving().Modality.LLM)
        try:
            rendered = self.tokenizer.apply_chat_template(
                turns, tools=tools, add_generation_prompt=True, **chat_template_kwargs
            )
        except (TemplateError, TypeError, LookupError) as error:
            raise ValueError(f"the model's chat template refuses these messages: {error}") from error
        return len(rendered["input_ids"])


async def _read(request: Request) -> bytes:
    # A web page can post any other type to this machine without its browser asking first.
    if (kind := request.headers.get("content-type", "").partition(";")[0].strip().lower()) != "application/json":
        raise HTTPException(415, f"Content-Type is {kind!r}, but must be application/json")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BYTES:
                raise HTTPException(413, f"the request is over {MAX_BYTES >> 20} MiB, but must be no larger")
    except ClientDisconnect as error:
        raise ValueError("the request is cut short") from error
    return bytes(body)


def _refuse(_: Request, error: Exception) -> JSONResponse:
    status, message = (error.status_code, error.detail) if isinstance(error, HTTPException) else (400, str(error))
    return JSONResponse({"error": {"message": message[:1000], "type": "invalid_request_error"}}, status)
