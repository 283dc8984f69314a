"""JSON bodies in; JSON and server-sent events out."""

from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any

import msgspec
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

MAX_BODY_BYTES = 32 << 20


class JsonRequest(Request):
    async def stream(self) -> AsyncGenerator[bytes, None]:
        declared, received = int(self.headers.get("content-length", 0)), 0
        async for piece in super().stream():
            received += len(piece)
            if max(declared, received) > MAX_BODY_BYTES:
                raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
            yield piece

    async def json(self) -> Any:
        # Unlike the standard library, msgspec refuses NaN and halves of surrogate pairs.
        try:
            return msgspec.json.decode(await self.body())
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, f"The body is not valid JSON: {error}") from None


class JsonRoute(APIRoute):
    """A route whose body is bounded, strict JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_json(request: Request) -> Response:
            return await handle(JsonRequest(request.scope, request.receive))

        return handle_json


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def event(data: Any) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


class EventStream(Response):
    """Sends the status only with the first event, so that an error before it is an HTTP error.

    It does not listen for a hang-up: Serve cancels the task, and that closes `events`.
    """

    def __init__(self, events: AsyncGenerator[bytes, None], on_error: Callable[[Exception], bytes]) -> None:
        self.events = events
        self.on_error = on_error
        self.background = None
        self.raw_headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self.events) as events:
            first, last = await anext(events), b""
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            try:
                async for body in events:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            except Exception as error:
                last = self.on_error(error)
            await send({"type": "http.response.body", "body": last})
