"""JSON bodies in; JSON and server-sent events out."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any

import msgspec
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from rayllm.validation import nests_within

MAX_BODY_BYTES = 8 << 20
MAX_DEPTH = 100
MAX_CONTAINERS = 50_000  # each takes far longer to check than to send
# JSON allows these in a string, but the line readers of httpx and requests split at them.
LINE_BREAKS = {character.encode(): rb"\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


class JsonRequest(Request):
    async def stream(self) -> AsyncGenerator[bytes, None]:
        declared, received = int(self.headers.get("content-length", 0)), 0
        async for piece in super().stream():
            received += len(piece)
            if max(declared, received) > MAX_BODY_BYTES:
                raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
            yield piece

    async def json(self) -> Any:
        body = await self.body()
        brackets = count_brackets(body)
        if brackets > MAX_CONTAINERS and count_brackets(without_strings(body)) > MAX_CONTAINERS:
            raise HTTPException(400, f"The body is over the limit of {MAX_CONTAINERS} arrays and objects.")
        try:
            value = msgspec.json.decode(body)  # unlike the standard library, it refuses NaN and surrogates
            fits = brackets <= MAX_DEPTH or await asyncio.to_thread(nests_within, value, MAX_DEPTH)
        except RecursionError:
            fits = False
        except ValueError as error:
            raise HTTPException(400, f"The body is not valid JSON: {error}") from None
        if not fits:
            raise HTTPException(400, f"The body nests deeper than the limit of {MAX_DEPTH}.")
        return value


def without_strings(body: bytes) -> bytes:
    return b"".join(body.replace(rb"\\", b"").replace(rb"\"", b"").split(b'"')[::2])


def count_brackets(body: bytes) -> int:
    return body.count(b"[") + body.count(b"{")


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


def json_line(data: Any) -> bytes:
    line = msgspec.json.encode(data)
    for line_break, escaped in LINE_BREAKS.items():
        line = line.replace(line_break, escaped)
    return line + b"\n"


def event(data: Any) -> bytes:
    return b"data: %b\n" % json_line(data)


def named_event(data: dict[str, Any]) -> bytes:
    return b"event: %b\n%b" % (data["type"].encode(), event(data))


class EventStream(Response):
    """Sends the status only with the first event, so that an error before it is an HTTP error.

    It does not listen for a hang-up: Serve cancels the task, and that closes `events`.
    """

    def __init__(
        self,
        events: AsyncGenerator[bytes, None],
        on_error: Callable[[Exception], bytes],
        media_type: bytes = b"text/event-stream; charset=utf-8",
    ) -> None:
        self.events = events
        self.on_error = on_error
        self.background = None
        self.raw_headers = [(b"content-type", media_type), (b"cache-control", b"no-cache")]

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
