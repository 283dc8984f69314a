"""A replica's end of the line to the ingress: one message after each step, for all of its calls."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

import zmq
from msgspec import msgpack

from rayllm.deployments.messages import Address, Call, Piece
from rayllm.engine.outputs.processor import Generator
from rayllm.engine.request import Delta, SequenceUpdate

LINGER_MS = 10_000  # for which a closed line goes on sending what it holds

encode = msgpack.Encoder().encode


class Line:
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
        self.pieces: list[Piece] = []

    def flush(self) -> None:
        if self.pieces:
            # ZeroMQ gives up for good if the ingress is gone and another service has taken its port.
            with suppress(zmq.Again):
                self.socket.send(encode(self.pieces), zmq.DONTWAIT)
            self.pieces.clear()


@dataclass(slots=True)
class Job:
    """A call that is being answered."""

    inbox: int
    line: Line
    unfinished: set[str] = field(default_factory=set)  # request ids
    sent: int = 0
    over: asyncio.Event = field(default_factory=asyncio.Event)


class Sender:
    def __init__(self, generator: Generator, fingerprint: int) -> None:
        self.generator = generator
        self.fingerprint = fingerprint
        self.jobs: dict[str, Job] = {}  # by request id
        self.lines: dict[Address, Line] = {}

    async def answer(self, call: Call) -> None:
        """Returns once the last piece is sent. Cancelling it aborts the requests."""
        job = Job(call.inbox, self.line_to(call.address))
        try:
            for request in call.requests:
                if given_up := self.jobs.get(request.id):  # the new call has overtaken its cancellation
                    self.end(given_up)
                self.generator.add(request)
                self.jobs[request.id] = job
                job.unfinished.add(request.id)
            self.post(job, None)
            job.line.flush()
            await job.over.wait()
        finally:
            self.end(job)

    def deliver(self, updates: list[SequenceUpdate]) -> None:
        deltas = self.generator.process(updates)
        ending = {delta.request_id: delta for delta in deltas if delta.request_id not in self.generator.requests}
        for delta in deltas:
            job = self.jobs[delta.request_id]
            if ending.get(delta.request_id) is delta:
                job.unfinished.remove(delta.request_id)
                del self.jobs[delta.request_id]
            self.post(job, delta)
        for line in self.lines.values():
            line.flush()

    def post(self, job: Job, delta: Delta | None) -> None:
        job.line.pieces.append(Piece(job.inbox, job.sent, self.fingerprint, delta, last=not job.unfinished))
        job.sent += 1
        if not job.unfinished:
            job.over.set()

    def end(self, job: Job) -> None:
        while job.unfinished:
            request_id = job.unfinished.pop()
            self.generator.abort(request_id)
            del self.jobs[request_id]
        job.over.set()

    def line_to(self, address: Address) -> Line:
        if address not in self.lines:
            # A new ingress may have replaced another, whose line would try to connect for ever.
            busy = {job.line for job in self.jobs.values()}
            for idle in [other for other, line in self.lines.items() if line not in busy]:
                self.lines.pop(idle).socket.close(LINGER_MS)
            self.lines[address] = Line(address)
        return self.lines[address]
