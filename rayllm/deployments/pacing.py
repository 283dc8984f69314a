"""Merges tokens into chunks, under a budget of chunks per second.

Every chunk costs about a millisecond in Ray's proxy, and an engine makes ten thousand tokens a second.
So the time between a stream's chunks grows with the number of streams. The first and the last never wait.
"""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from rayllm.engine.generation.generator import Generator
from rayllm.engine.request import Delta, Request, SequenceUpdate

RECEIPT_S = 5.0  # a call that has no token by then gets an empty chunk, to show that a replica has it


@dataclass(slots=True)
class Outbox:
    """What one call has not been sent yet."""

    unfinished: set[str]
    deltas: dict[tuple[str, int], Delta] = field(default_factory=dict)  # one for each choice
    due: float = 0.0
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    timer: asyncio.TimerHandle | None = None

    def put(self, delta: Delta) -> None:
        held = self.deltas.setdefault((delta.request_id, delta.index), delta)
        if held is not delta:
            extend(held, delta)

    def release_at(self, when: float) -> None:
        self.timer = asyncio.get_running_loop().call_at(when, self.ready.set)

    def take(self) -> list[Delta]:
        if self.timer:
            self.timer.cancel()
        self.ready.clear()
        deltas, self.deltas, self.timer = self.deltas, {}, None
        return list(deltas.values())


def extend(delta: Delta, later: Delta) -> None:
    delta.text += later.text
    delta.token_ids += later.token_ids
    delta.finish_reason = later.finish_reason
    delta.stop_reason = later.stop_reason
    delta.error = later.error
    if later.logprobs:
        delta.logprobs = (delta.logprobs or []) + later.logprobs
        delta.offsets = (delta.offsets or []) + (later.offsets or [])


class Pacer:
    def __init__(self, generator: Generator, chunks_per_second: float) -> None:
        self.generator = generator
        self.chunks_per_second = chunks_per_second
        self.outboxes: dict[str, Outbox] = {}  # by request id
        self.streams = 0
        self.clock = asyncio.get_running_loop().time

    async def chunks(self, requests: list[Request]) -> AsyncGenerator[list[Delta], None]:
        """Closing or cancelling this aborts the requests."""
        outbox = Outbox({request.id for request in requests})
        outbox.release_at(self.clock() + RECEIPT_S)
        self.streams += requests[0].stream
        try:
            for request in requests:
                self.generator.add(request)
                self.outboxes[request.id] = outbox
            while outbox.unfinished or outbox.deltas:
                await outbox.ready.wait()
                if deltas := outbox.take():
                    outbox.due = self.clock() + self.streams / self.chunks_per_second
                yield deltas
        finally:
            self.streams -= requests[0].stream
            for request in requests:
                self.generator.abort(request.id)
                self.outboxes.pop(request.id, None)

    def deliver(self, updates: list[SequenceUpdate]) -> None:
        now = self.clock()
        for delta in self.generator.process(updates):
            outbox = self.outboxes[delta.request_id]
            outbox.put(delta)
            if delta.finish_reason and delta.request_id not in self.generator.requests:
                outbox.unfinished.discard(delta.request_id)
            if now >= outbox.due or not outbox.unfinished:
                outbox.ready.set()
            elif not outbox.timer:
                outbox.release_at(outbox.due)
