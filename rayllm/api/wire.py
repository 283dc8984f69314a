"""JSON bodies in; JSON and server-sent events out.

All streams share one event loop, and a call into C holds the GIL even in another thread. So large work runs in a
thread, and in calls of a bounded size.
"""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from contextlib import aclosing
from itertools import accumulate, islice
from typing import Any

import msgspec
from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import TypeAdapter, ValidationError
from starlette.types import Receive, Scope, Send

from rayllm.errors import RequestError

MAX_BODY_BYTES = 8 << 20
MAX_BODY_BYTES_WITH_IMAGES = 32 << 20  # where some model takes them
MAX_DEPTH = 100
# The decoder holds the GIL throughout, for about 30 ms at any of these.
MAX_ITEMS = {"arrays and objects": 50_000, "keys": 75_000, "values": 300_000}
INLINE_BYTES = 1 << 14  # a body up to this size is parsed sooner than a thread would start on it
SCAN_BYTES = 1 << 16
LONE_SURROGATE = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE)
NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")

# Ray's proxy takes whatever is sent and holds it for a client that does not read, so the total needs a bound.
MAX_STREAM_BYTES = 256 << 20
SEND_BYTES = 1 << 18
ENCODED_AT_ONCE = 128  # items of a list
# JSON allows these in a string, but the line readers of httpx and requests split at them.
LINE_BREAKS = {character.encode(): rb"\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


class JsonRequest(Request):
    parsed: Any = None

    async def stream(self) -> AsyncGenerator[bytes, None]:
        declared, received = int(self.headers.get("content-length", 0)), 0
        takes_images = any(one.input_processor.images for one in self.app.state.catalog.models)
        limit = MAX_BODY_BYTES_WITH_IMAGES if takes_images else MAX_BODY_BYTES
        async for chunk in super().stream():
            received += len(chunk)
            if max(declared, received) > limit:
                raise HTTPException(413, f"The body is over the limit of {limit >> 20} MiB.")
            yield chunk

    async def json(self) -> Any:
        return self.parsed


class JsonRoute(APIRoute):
    """A route whose body is bounded, strict JSON. FastAPI gets it already validated, as it would do that inline."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        annotation = self.body_field.field_info.annotation if self.body_field else None
        model = TypeAdapter(annotation) if annotation else None

        async def handle_json(original: Request) -> Response:
            request = JsonRequest(original.scope, original.receive)
            if model and (body := await request.body()):
                if len(body) <= INLINE_BYTES:
                    request.parsed = parse(body, model)
                else:
                    request.parsed = await asyncio.to_thread(parse, body, model, limits_for(request))
            return await handle(request)

        return handle_json


def limits_for(request: Request) -> dict[str, int]:
    """The token ids of one whole context always fit."""
    context = max(one.input_processor.checkpoint.max_model_len for one in request.app.state.catalog.models)
    return MAX_ITEMS | {"values": max(MAX_ITEMS["values"], context + 1024)}


def parse(body: bytes, model: TypeAdapter[Any], limits: dict[str, int] = MAX_ITEMS) -> Any:
    check_limits(body, limits)
    try:
        value = decode(body)
    except ValueError as error:
        raise HTTPException(400, f"The body is not valid JSON: {error}") from None
    try:
        return model.validate_python(value)
    except ValidationError as error:
        problems = error.errors(include_url=False)
        raise RequestValidationError([one | {"loc": ("body", *one["loc"])} for one in problems]) from None


def decode(body: bytes) -> Any:
    """Unlike the standard library, it refuses NaN. A client that cuts text may leave half of a surrogate pair."""
    try:
        return msgspec.json.decode(body)
    except ValueError:
        return msgspec.json.decode(LONE_SURROGATE.sub(lambda match: rb"\ufffd" if match[1] else match[0], body))


def check_limits(body: bytes, limits: dict[str, int]) -> None:
    """Counts what the body holds without decoding it, since the decoder cannot be stopped halfway."""
    counts: Counter[str] = Counter()
    depth, quotes, escape = 0, 0, b""
    for start in range(0, len(body), SCAN_BYTES):
        chunk = (escape + body[start : start + SCAN_BYTES]).replace(rb"\\", b"")
        escape = b"\\" * chunk.endswith(b"\\")
        parts = chunk.replace(rb"\"", b"").split(b'"')
        syntax = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        counts["keys"] += syntax.count(b":")
        counts["arrays and objects"] += syntax.count(b"[") + syntax.count(b"{")
        counts["values"] += syntax.count(b",")
        for name, limit in limits.items():
            if counts[name] > limit:
                raise HTTPException(400, f"The body is over the limit of {limit} {name}.")
        changes = (1 if bracket in b"[{" else -1 for bracket in syntax.translate(None, NOT_BRACKETS))
        depths = list(accumulate(changes, initial=depth))
        if max(depths) > MAX_DEPTH:
            raise HTTPException(400, f"The body nests deeper than the limit of {MAX_DEPTH}.")
        depth = depths[-1]


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send_body(send, bytes(self.body), more=False)


async def send_body(send: Send, body: bytes, more: bool) -> None:
    """In slices, since Serve copies each message on the event loop."""
    start = 0
    while len(body) - start > SEND_BYTES:
        await send({"type": "http.response.body", "body": body[start : start + SEND_BYTES], "more_body": True})
        await asyncio.sleep(0)
        start += SEND_BYTES
    await send({"type": "http.response.body", "body": body[start:], "more_body": more})


def encoded(value: Any) -> msgspec.Raw:
    """JSON that a later encoding only copies."""
    return msgspec.Raw(msgspec.json.encode(value))


def json_list(items: Iterable[Any]) -> list[Any] | msgspec.Raw:
    """A long list is encoded as it is made, so that neither the encoder nor the collector meets all of it."""
    rest = iter(items)
    batch = list(islice(rest, ENCODED_AT_ONCE))
    if len(batch) < ENCODED_AT_ONCE:
        return batch
    parts: list[bytes] = []
    while batch:
        parts += b"," if parts else b"[", msgspec.json.encode(batch)[1:-1]
        batch = list(islice(rest, ENCODED_AT_ONCE))
    return msgspec.Raw(b"".join([*parts, b"]"]))


def json_line(data: Any) -> bytes:
    line = msgspec.json.encode(data)
    for line_break, escaped in () if line.isascii() else LINE_BREAKS.items():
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
            await send_body(send, first, more=True)
            sent = len(first)
            try:
                async for body in events:
                    sent += len(body)
                    if sent > MAX_STREAM_BYTES:
                        raise RequestError(
                            f"The stream is over the limit of {MAX_STREAM_BYTES >> 20} MiB. "
                            "Ask for fewer choices, tokens or logprobs."
                        )
                    await send_body(send, body, more=True)
            except Exception as error:
                last = self.on_error(error)
            await send_body(send, last, more=False)
