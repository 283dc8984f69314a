"""Sends a replica's tokens: after each step, one message to each ingress, for all of its calls."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from uuid import uuid4

import zmq
import zmq.asyncio
from msgspec import msgpack

from rayllm.deployments.messages import GenerateCall, StreamFrame
from rayllm.engine.control import FIRST_VERSION
from rayllm.engine.outputs.processor import OutputProcessor
from rayllm.engine.request import Delta, SequenceUpdate
from rayllm.sockets import Address, connect, new_socket

HEARTBEAT_MS = 1000
SILENCE_MS = 5000  # ZeroMQ's own thread answers a heartbeat, so a busy ingress is not silent

encode = msgpack.Encoder().encode


class IngressConnection:
    """To one ingress. It closes, and calls `on_loss`, when it breaks or cannot be made."""

    def __init__(self, address: Address, on_loss: Callable[[], None]) -> None:
        self.socket = new_socket(zmq.PUSH)
        self.socket.set(zmq.HEARTBEAT_IVL, HEARTBEAT_MS)
        for limit in zmq.HEARTBEAT_TIMEOUT, zmq.CONNECT_TIMEOUT, zmq.HANDSHAKE_IVL:
            self.socket.set(limit, SILENCE_MS)
        self.socket.monitor(url := f"inproc://{uuid4()}", zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
        self.events = zmq.asyncio.Socket(self.socket.context, zmq.PAIR)
        self.events.connect(url)
        connect(self.socket, address)
        self.frames: list[StreamFrame] = []
        self.task = asyncio.create_task(self.watch(on_loss))

    async def watch(self, on_loss: Callable[[], None]) -> None:
        try:
            await self.events.recv_multipart()
            on_loss()
        finally:
            self.socket.disable_monitor()  # first: an event that nobody can take blocks all of ZeroMQ's I/O
            self.socket.close()
            self.events.close()

    def flush(self) -> None:
        if self.frames:
            with suppress(zmq.Again):  # it is lost, which is about to be noticed
                self.socket.send(encode(self.frames), zmq.DONTWAIT)
            self.frames.clear()


@dataclass(slots=True)
class ActiveCall:
    inbox: int
    connection: IngressConnection
    unfinished: set[str] = field(default_factory=set)  # request ids
    num_frames: int = 0
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Sender:
    def __init__(self, output_processor: OutputProcessor, flush_core: Callable[[], None], fingerprint: int) -> None:
        self.output_processor = output_processor
        self.flush_core = flush_core
        self.fingerprint = fingerprint
        self.weight_version = FIRST_VERSION
        self.calls: dict[str, ActiveCall] = {}  # by request id
        self.connections: dict[Address, IngressConnection] = {}

    async def answer(self, call: GenerateCall) -> None:
        """Returns once the last frame is sent, or the ingress is gone. Cancelling it aborts the requests."""
        active = ActiveCall(call.inbox, self.connection_to(call.address))
        try:
            for request in call.requests:
                if given_up := self.calls.get(request.id):  # the new call has overtaken its cancellation
                    self.end(given_up)
                self.output_processor.add(request)
                self.calls[request.id] = active
                active.unfinished.add(request.id)
            self.flush_core()
            self.post(active, None)
            active.connection.flush()
            await active.ended.wait()
        finally:
            self.end(active)

    def deliver(self, updates: list[SequenceUpdate]) -> None:
        self.send(self.output_processor.process(updates))

    def interrupt(self) -> None:
        self.send(self.output_processor.interrupt())

    def send(self, deltas: list[Delta]) -> None:
        self.flush_core()  # stop strings abort sequences, and beams add them
        ending = {delta.request_id: delta for delta in deltas if delta.request_id not in self.output_processor.requests}
        for delta in deltas:
            delta.weight_version = self.weight_version
            active = self.calls[delta.request_id]
            if ending.get(delta.request_id) is delta:
                active.unfinished.remove(delta.request_id)
                del self.calls[delta.request_id]
            self.post(active, delta)
        for connection in self.connections.values():
            connection.flush()

    def post(self, active: ActiveCall, delta: Delta | None) -> None:
        last = not active.unfinished
        active.connection.frames.append(StreamFrame(active.inbox, active.num_frames, self.fingerprint, delta, last))
        active.num_frames += 1
        if last:
            active.ended.set()

    def end(self, active: ActiveCall) -> None:
        while active.unfinished:
            request_id = active.unfinished.pop()
            self.output_processor.abort(request_id)
            del self.calls[request_id]
        self.flush_core()
        active.ended.set()

    def connection_to(self, address: Address) -> IngressConnection:
        if address not in self.connections:
            self.connections[address] = IngressConnection(address, lambda: self.drop(address))
        return self.connections[address]

    def drop(self, address: Address) -> None:
        """Ray does not cancel the calls of an ingress that has died. One that lives resumes them."""
        connection = self.connections.pop(address)
        for active in [active for active in self.calls.values() if active.connection is connection]:
            self.end(active)
