"""Gives each request's deltas to its own asyncio consumer."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from rayllm.engine.generation.generator import Generator
from rayllm.engine.request import Delta, Request, SequenceUpdate
from rayllm.errors import RequestError


@dataclass(slots=True)
class Mailbox:
    deltas: list[Delta] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Streams:
    """Every method must be called from the one event loop."""

    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        self.mailboxes: dict[str, Mailbox] = {}
        self.error: BaseException | None = None

    async def stream(self, request: Request) -> AsyncGenerator[list[Delta], None]:
        """Yields all that has arrived since the last time. Closing or cancelling it aborts the request."""
        if self.error:
            raise self.error
        if request.id in self.mailboxes:
            raise RequestError(f"A request with the id {request.id!r} is already running.", "request_id")
        self.generator.add(request)
        mailbox = self.mailboxes[request.id] = Mailbox()
        try:
            while mailbox.deltas or request.id in self.generator.requests:
                if mailbox.deltas:
                    deltas, mailbox.deltas = mailbox.deltas, []
                    if deltas[-1].error:
                        raise RequestError(deltas[-1].error)
                    yield deltas
                elif self.error:
                    raise self.error
                else:
                    mailbox.changed.clear()
                    await mailbox.changed.wait()
        finally:
            del self.mailboxes[request.id]
            self.generator.abort(request.id)

    def deliver(self, updates: list[SequenceUpdate]) -> None:
        for delta in self.generator.process(updates):
            mailbox = self.mailboxes[delta.request_id]
            mailbox.deltas.append(delta)
            mailbox.changed.set()

    def abort(self, request_id: str) -> None:
        """Ends a stream from outside, after the deltas that it already has."""
        self.generator.abort(request_id)
        if mailbox := self.mailboxes.get(request_id):
            mailbox.changed.set()

    def fail(self, error: BaseException) -> None:
        """Raises the error in every stream, now and later."""
        self.error = error
        for mailbox in self.mailboxes.values():
            mailbox.changed.set()
