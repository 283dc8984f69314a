"""Holds a call's tokens until its stream takes them. What arrives meanwhile goes out as one chunk.

So an ingress that keeps up sends every token by itself. Ray's Python proxy never pushes back, and spends about a
millisecond on a chunk, so behind it a budget spaces the chunks. The first and the last never wait.
"""

import asyncio
from collections.abc import AsyncGenerator

from rayllm.deployments.ingress.turns import Turns
from rayllm.deployments.messages import StreamFrame
from rayllm.engine.request import Delta


class LostFrameError(Exception):
    """What a replica sent did not all arrive."""


class Inbox:
    """What has come for one call, and has not gone on to its client."""

    def __init__(self, turns: Turns) -> None:
        self.turns = turns
        self.loop = asyncio.get_running_loop()
        self.deltas: dict[tuple[str, int], Delta] = {}  # one for each choice
        self.frames = 0
        self.fingerprint: int | None = None
        self.complete = False
        self.error: BaseException | None = None
        self.due = 0.0  # of its next chunk, once it has had its first
        self.ready = asyncio.Event()
        self.timer: asyncio.TimerHandle | None = None

    def put(self, frame: StreamFrame) -> None:
        if frame.number != self.frames:  # a connection broke, or Serve has sent the call to a second replica
            self.fail(LostFrameError())
        if self.error:
            return
        self.frames += 1
        self.fingerprint = frame.fingerprint
        self.complete = frame.last
        if delta := frame.delta:
            held = self.deltas.setdefault((delta.request_id, delta.index), delta)
            if held is not delta:
                held.extend(delta)
        if frame.last or not self.due:
            self.ready.set()
        elif self.loop.time() >= self.due:
            self.turns.add(self.ready)
        elif not self.timer:
            self.timer = self.loop.call_at(self.due, self.turns.add, self.ready)

    def fail(self, error: BaseException) -> None:
        if not (self.error or self.complete):
            self.error = error
            self.ready.set()

    async def wait(self) -> None:
        """Until there is something to take. An error is raised once all that came before it is taken."""
        await self.ready.wait()
        if self.error and not self.deltas:
            raise self.error

    def take(self, pause_s: float) -> list[Delta]:
        if self.timer:
            self.timer.cancel()
            self.timer = None
        if not self.error:
            self.ready.clear()
        deltas = list(self.deltas.values())
        self.deltas.clear()
        if deltas:
            self.due = self.loop.time() + pause_s
        return deltas


class Pacer:
    def __init__(self, chunks_per_second: float) -> None:
        self.chunks_per_second = chunks_per_second  # for all ingresses together
        self.streams = 0

    async def chunks(self, inbox: Inbox, streamed: bool, num_ingresses: int = 1) -> AsyncGenerator[list[Delta], None]:
        self.streams += streamed
        try:
            while inbox.deltas or not inbox.complete:
                await inbox.wait()
                if deltas := inbox.take(self.streams * num_ingresses / self.chunks_per_second):
                    yield deltas
        finally:
            self.streams -= streamed
