"""A replica's end of the step loop that runs in its worker.

Ray starts and watches the worker. Steps travel over ZeroMQ, which takes a tenth of an actor call's time.
"""

import asyncio
from collections.abc import Awaitable, Callable
from tempfile import TemporaryDirectory
from typing import Any

import ray
import zmq
import zmq.asyncio
from msgspec import msgpack
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayllm.deployments.messages import Report
from rayllm.deployments.placement import Placement
from rayllm.deployments.worker import WorkerActor
from rayllm.engine.loop import Stats
from rayllm.engine.request import SequenceRequest, SequenceUpdate
from rayllm.errors import EngineError, SetupError


class RemoteLoop:
    def __init__(self, model: str, placement: Placement) -> None:
        """Starts the worker, without waiting for it."""
        group = ray.util.get_current_placement_group()
        assert group is not None
        beside_replica = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=0)
        actor = ray.remote(WorkerActor).options(
            **placement.worker_options, scheduling_strategy=beside_replica
        )
        self.worker: Any = actor.remote()
        self.loaded = self.worker.load.remote(model, placement.engine, placement.threads)
        self.socket = zmq.asyncio.Context.instance().socket(zmq.PAIR)
        self.socket.hwm = self.socket.linger = 0
        self.encode, self.decode = msgpack.Encoder().encode, msgpack.Decoder(Report).decode
        self.stats = Stats()
        self.reports = 0

    async def connect(self) -> None:
        try:
            await self.loaded
        except RayTaskError as error:
            if isinstance(error.cause, SetupError):
                raise SetupError(str(error.cause)) from None
            raise
        # A socket in a private folder opens no port, and needs its name only until the worker has connected.
        with TemporaryDirectory(prefix="rayllm-") as folder:
            address = f"ipc://{folder}/steps"
            self.socket.bind(address)
            self.running = asyncio.ensure_future(self.worker.run.remote(address))
            await first_of(self.socket.recv(), self.running)

    def add(self, request: SequenceRequest) -> None:
        self.socket.send(self.encode(request))

    def abort(self, sequence_id: int) -> None:
        self.socket.send(self.encode(sequence_id))

    async def follow(self, deliver: Callable[[list[SequenceUpdate]], None], step_timeout_s: float) -> None:
        """Passes each step's updates on. It ends only by raising: when the worker fails, dies or hangs."""
        await first_of(self.running, self.receive(deliver), self.detect_silence(step_timeout_s))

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
        raise EngineError(f"The worker has not finished a step in {limit_s:g} s (step_timeout_s).")


async def first_of(*awaitables: Awaitable[Any]) -> None:
    done, _ = await asyncio.wait(map(asyncio.ensure_future, awaitables), return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()
