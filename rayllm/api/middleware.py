"""What happens around every request: it is counted, it stops when its client goes, and it outlives a redeploy."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rayllm.api.access import route_path
from rayllm.api.context import RequestContext, current
from rayllm.api.errors import HANG_UP, describe, error_response
from rayllm.api.metrics import Metrics
from rayllm.api.model import Catalog, ModelChangedError
from rayllm.errors import EngineError

logger = logging.getLogger("ray.serve.rayllm")

CONTEXT = "rayllm.context"  # its key in the ASGI scope
MAX_RESTARTS = 16


class RecordRequests:
    """Gives each request its context, counts it by status, and logs it if it fails."""

    def __init__(self, app: ASGIApp, metrics: Metrics, paths: Collection[str]) -> None:
        self.app = app
        self.metrics = metrics
        self.paths = paths  # a client's own would make any number of series

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        scope[CONTEXT] = context = RequestContext(dict(scope["headers"]))
        token = current.set(context)
        status, is_complete = 500, False

        async def note_status(message: Message) -> None:
            nonlocal status, is_complete
            if not message.get("more_body"):
                status = message.get("status", status)
                is_complete = message["type"] == "http.response.body"
            await send(message)

        try:
            await self.app(scope, receive, note_status)
        except asyncio.CancelledError:
            status = status if is_complete else HANG_UP
            raise
        finally:
            current.reset(token)
            self.record(route_path(scope), context.fault.status if context.fault else status, context)

    def record(self, path: str, status: int, context: RequestContext) -> None:
        route = path if path in self.paths else "other"
        self.metrics.count(("http_requests", route, str(status)))
        if status >= 400 and route != "/health":
            fault, key = context.fault, f" with the key {context.caller.name}" if context.caller else ""
            # The message of a client's error may quote its prompt.
            cause = fault and (fault.message if status >= 500 else fault.code or fault.param)
            logger.warning("%s%s ended with %d%s", route, key, status, f": {cause!r:.500}" if cause else "")


class SuperviseRequests:
    """Cancels a request whose client or proxy is gone, and runs one again that met another version of its model."""

    def __init__(self, app: ASGIApp, catalog: Catalog) -> None:
        self.app = app
        self.catalog = catalog

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self.app(scope, receive, send)
        client = Client(receive, send)
        try:
            for _ in range(MAX_RESTARTS):
                try:
                    return await self.app(scope, client.from_the_start(), client.send)
                except ModelChangedError as change:
                    self.catalog.switch_to(change.model)
            fault = describe(EngineError("The model changed too often while this request waited. Send it again."))
            await error_response(fault, scope["path"])(scope, receive, client.send)
        finally:
            client.stop_watching()


class Client:
    """Keeps the body, so that it can be read again, and from its end watches for a hang-up."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self.receive = receive
        self.send_on = send
        self.messages: list[Message] = []
        self.handler = asyncio.current_task()
        self.watcher: asyncio.Task[None] | None = None

    def from_the_start(self) -> Receive:
        earlier = iter(self.messages.copy())

        async def receive() -> Message:
            if message := next(earlier, None):
                return message
            self.messages.append(message := await self.receive())
            if not (message.get("more_body") or self.watcher):
                self.watcher = asyncio.create_task(self.watch())
            return message

        return receive

    async def watch(self) -> None:
        with suppress(Exception):  # Serve tells of a dead proxy only by raising here, and cancels nothing
            await self.receive()
        if self.handler and not self.handler.cancelling():
            self.handler.cancel()

    def stop_watching(self) -> None:
        if self.watcher:
            self.watcher.cancel()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.stop_watching()  # a server reports the end of a response as a disconnect
        await self.send_on(message)
