"""A replica's end of the line to the ingress: one message after each step, for all of its calls."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

import zmq
from msgspec import msgpack

from rayllm.deployments.messages import Address, GenerateCall, StreamFrame
from rayllm.engine.outputs.processor import OutputProcessor
from rayllm.engine.request import Delta, SequenceUpdate

LINGER_MS = 10_000  # for which a closed line goes on sending what it holds

encode = msgpack.Encoder().encode


class IngressConnection:
    """To one ingress."""

    def __init__(self, address: Address) -> None:
        self.socket: zmq.SyncSocket = zmq.Context.instance().socket(zmq.PUSH)
        public, secret = zmq.curve_keypair()
        self.socket.set(zmq.CURVE_PUBLICKEY, public)
        self.socket.set(zmq.CURVE_SECRETKEY, secret)
        self.socket.set(zmq.CURVE_SERVERKEY, address.key)
        self.socket.set(zmq.SNDHWM, 0)
        self.socket.set(zmq.IPV6, 1)
        self.socket.connect(address.url)
        self.frames: list[StreamFrame] = []

    def flush(self) -> None:
        if self.frames:
            # ZeroMQ gives up for good if the ingress is gone and another service has taken its port.
            with suppress(zmq.Again):
                self.socket.send(encode(self.frames), zmq.DONTWAIT)
            self.frames.clear()


@dataclass(slots=True)
class ActiveCall:
    """A call that is being answered."""

    inbox: int
    connection: IngressConnection
    unfinished: set[str] = field(default_factory=set)  # request ids
    sent: int = 0
    over: asyncio.Event = field(default_factory=asyncio.Event)


class Sender:
    def __init__(self, output_processor: OutputProcessor, fingerprint: int) -> None:
        self.output_processor = output_processor
        self.fingerprint = fingerprint
        self.jobs: dict[str, ActiveCall] = {}  # by request id
        self.lines: dict[Address, IngressConnection] = {}

    async def answer(self, call: GenerateCall) -> None:
        """Returns once the last piece is sent. Cancelling it aborts the requests."""
        job = ActiveCall(call.inbox, self.line_to(call.address))
        try:
            for request in call.requests:
                if given_up := self.jobs.get(request.id):  # the new call has overtaken its cancellation
                    self.end(given_up)
                self.output_processor.add(request)
                self.jobs[request.id] = job
                job.unfinished.add(request.id)
            self.post(job, None)
            job.connection.flush()
            await job.over.wait()
        finally:
            self.end(job)

    def deliver(self, updates: list[SequenceUpdate]) -> None:
        deltas = self.output_processor.process(updates)
        ending = {delta.request_id: delta for delta in deltas if delta.request_id not in self.output_processor.requests}
        for delta in deltas:
            job = self.jobs[delta.request_id]
            if ending.get(delta.request_id) is delta:
                job.unfinished.remove(delta.request_id)
                del self.jobs[delta.request_id]
            self.post(job, delta)
        for connection in self.lines.values():
            connection.flush()

    def post(self, job: ActiveCall, delta: Delta | None) -> None:
        job.connection.frames.append(StreamFrame(job.inbox, job.sent, self.fingerprint, delta, last=not job.unfinished))
        job.sent += 1
        if not job.unfinished:
            job.over.set()

    def end(self, job: ActiveCall) -> None:
        while job.unfinished:
            request_id = job.unfinished.pop()
            self.output_processor.abort(request_id)
            del self.jobs[request_id]
        job.over.set()

    def line_to(self, address: Address) -> IngressConnection:
        if address not in self.lines:
            # A new ingress may have replaced another, whose line would try to connect for ever.
            busy = {job.connection for job in self.jobs.values()}
            for idle in [other for other, connection in self.lines.items() if connection not in busy]:
                self.lines.pop(idle).socket.close(LINGER_MS)
            self.lines[address] = IngressConnection(address)
        return self.lines[address]
