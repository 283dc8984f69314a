"""Receives the replicas' tokens.

Serve routes, counts and cancels a call, and tells when its replica dies. But each item of a stream of Serve's
costs both ends a third of a millisecond, so the tokens come back over ZeroMQ.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import zmq
import zmq.asyncio
from msgspec import msgpack

from rayllm.deployments.ingress.pacing import Inbox
from rayllm.deployments.ingress.turns import Turns
from rayllm.deployments.messages import StreamFrame
from rayllm.sockets import listen

decode = msgpack.Decoder(list[StreamFrame]).decode


class Receiver:
    def __init__(self, host: str) -> None:
        self.socket = zmq.asyncio.Context.instance().socket(zmq.PULL)
        self.address = listen(self.socket, host)
        self.inboxes: dict[int, Inbox] = {}
        self.turns = Turns()
        self.numbers = count()
        self.task = asyncio.create_task(self.receive())

    @contextmanager
    def open_inbox(self) -> Iterator[tuple[int, Inbox]]:
        number = next(self.numbers)
        self.inboxes[number] = Inbox(self.turns)
        try:
            yield number, self.inboxes[number]
        finally:
            del self.inboxes[number]

    async def receive(self) -> None:
        while True:
            for frame in decode(await self.socket.recv()):
                if inbox := self.inboxes.get(frame.inbox):  # else the call was cancelled or given up
                    inbox.put(frame)
