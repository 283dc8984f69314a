"""A replica's end of the step loop, which runs in its leading rank."""

import asyncio
from collections.abc import Callable
from tempfile import TemporaryDirectory

import ray
import zmq
import zmq.asyncio
from msgspec import msgpack

from rayllm.deployments.executor.placement import Placement
from rayllm.deployments.executor.worker_group import WorkerGroup, first_of
from rayllm.deployments.messages import Report
from rayllm.engine.core import Stats
from rayllm.engine.request import SequenceRequest, SequenceUpdate
from rayllm.errors import EngineError


class EngineCoreClient:
    def __init__(self, model: str, placement: Placement) -> None:
        """Starts the ranks, without waiting for them."""
        group = ray.util.get_current_placement_group()
        assert group is not None
        self.workers = WorkerGroup(model, placement, group)
        self.socket = zmq.asyncio.Context.instance().socket(zmq.PAIR)
        self.socket.hwm = self.socket.linger = 0
        self.encode = msgpack.Encoder().encode
        self.decode = msgpack.Decoder(Report).decode
        self.stats = Stats()
        self.reports = 0

    async def connect(self) -> None:
        await self.workers.ready()
        # A socket in a private folder opens no port, and needs its name only until the leader has connected.
        with TemporaryDirectory(prefix="rayllm-") as folder:
            address = f"ipc://{folder}/steps"
            self.socket.bind(address)
            self.running = asyncio.ensure_future(self.workers.driver.serve.remote(address))
            await first_of(self.socket.recv(), self.running)

    def add(self, request: SequenceRequest) -> None:
        self.socket.send(self.encode(request))

    def abort(self, sequence_id: int) -> None:
        self.socket.send(self.encode(sequence_id))

    async def follow(self, deliver: Callable[[list[SequenceUpdate]], None], step_timeout_s: float) -> None:
        """Passes each step's updates on. It ends only by raising: when a rank fails, dies or hangs."""
        await first_of(
            self.running, *self.workers.following, self.receive(deliver), self.detect_silence(step_timeout_s)
        )

    async def receive(self, deliver: Callable[[list[SequenceUpdate]], None]) -> None:
        while True:
            report = self.decode(await self.socket.recv())
            self.stats = report.stats
            self.reports += 1
            deliver(report.updates)
            await asyncio.sleep(0)  # `recv` does not yield while reports are waiting

    async def detect_silence(self, limit_s: float) -> None:
        silent_s = 0
        while silent_s < limit_s:
            heard = self.reports
            await asyncio.sleep(1)
            silent_s = silent_s + 1 if self.reports == heard else 0
        raise EngineError(f"No step has ended in {limit_s:g} s (step_timeout_s).\n{await self.workers.stacks()}")
