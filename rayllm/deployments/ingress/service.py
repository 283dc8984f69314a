"""The deployment that `build_llm` gives: the API's routes as methods of a handle."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Message

from rayllm.api.errors import Fault
from rayllm.api.middleware import CONTEXT
from rayllm.deployments.ingress.deployment import SERVE_CHUNKS_PER_SECOND, Frontend
from rayllm.deployments.settings import AppSettings
from rayllm.errors import EngineError, OverloadedError, RequestError, UnknownModelError

Json = dict[str, Any]


class LLMService(Frontend):
    """Bodies, replies and chunks are dictionaries in OpenAI's shapes. Cancelling a call aborts its work.

    A call raises `RequestError` (or its kind `UnknownModelError`), `OverloadedError` or `EngineError`.
    """

    async def __init__(self, settings: AppSettings, handles: list[DeploymentHandle]) -> None:  # type: ignore[misc]
        await self.start(settings, handles, SERVE_CHUNKS_PER_SECOND)

    async def chat(self, body: Json) -> Json:
        return await call(self.api, "/v1/chat/completions", body)

    async def completions(self, body: Json) -> Json:
        return await call(self.api, "/v1/completions", body)

    async def embeddings(self, body: Json) -> Json:
        return await call(self.api, "/v1/embeddings", body)

    async def rerank(self, body: Json) -> Json:
        return await call(self.api, "/v1/rerank", body)

    async def stream_chat(self, body: Json) -> AsyncGenerator[Json, None]:
        async with aclosing(stream(self.api, "/v1/chat/completions", body)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def stream_completions(self, body: Json) -> AsyncGenerator[Json, None]:
        async with aclosing(stream(self.api, "/v1/completions", body)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def metrics(self) -> str:
        """In Prometheus' text format."""
        return (await self.api.state.metrics.snapshot()).render().decode()


async def call(app: ASGIApp, path: str, body: Json) -> Json:
    return msgspec.json.decode(b"".join([part async for part in post(app, path, encode(body, stream=False))]))


async def stream(app: ASGIApp, path: str, body: Json) -> AsyncGenerator[Json, None]:
    rest = b""
    async with aclosing(post(app, path, encode(body, stream=True))) as parts:
        async for part in parts:
            *events, rest = (rest + part).split(b"\n\n")
            for event in events:
                if event.startswith(b"data: {"):
                    yield msgspec.json.decode(event.removeprefix(b"data: "))


def encode(body: Json, stream: bool) -> bytes:
    try:
        return msgspec.json.encode({**body, "stream": stream})
    except (TypeError, ValueError) as error:
        raise RequestError(f"The body must be a dictionary of JSON values: {error}") from None


async def post(app: ASGIApp, path: str, body: bytes) -> AsyncGenerator[bytes, None]:
    """Runs a route in this process, so that a handle gets the checks, limits and metrics of HTTP."""
    headers = [(b"content-type", b"application/json")]
    scope: Json = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
    incoming: asyncio.Queue[Message] = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})
    outgoing: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def send(message: Message) -> None:
        if message.get("body") and not scope[CONTEXT].fault:
            outgoing.put_nowait(message["body"])

    task = asyncio.ensure_future(app(scope, incoming.get, send))
    task.add_done_callback(lambda _: outgoing.put_nowait(None))
    try:
        while part := await outgoing.get():
            yield part
        if error := task.exception():
            raise EngineError("The server failed. Its log has the cause.") from error
        if fault := scope[CONTEXT].fault:
            raise exception_of(fault)
    finally:
        task.cancel()


def exception_of(fault: Fault) -> Exception:
    if fault.status == 429:
        return OverloadedError(fault.message)
    if fault.status >= 500:
        return EngineError(fault.message)
    return (UnknownModelError if fault.status == 404 else RequestError)(fault.message, fault.param, fault.code)
