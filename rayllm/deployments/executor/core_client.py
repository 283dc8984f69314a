"""The client of an engine core that runs in a worker actor. A replica and `LLM` both use it."""

import asyncio
from collections.abc import Callable
from copy import copy
from typing import Any

import ray
import zmq
import zmq.asyncio
from msgspec import msgpack
from msgspec.structs import replace

from rayllm.deployments.executor.worker_actor import logits_processors_key
from rayllm.deployments.executor.worker_group import NETWORK_ADVICE, WorkerGroup
from rayllm.deployments.messages import Command, EngineCoreOutputs
from rayllm.engine.control import EngineStatus
from rayllm.engine.core import Stats
from rayllm.engine.request import SequenceRequest, SequenceUpdate
from rayllm.sockets import connect, new_socket

POLLS_PER_S = 10

encode = msgpack.Encoder().encode
decode = msgpack.Decoder(EngineCoreOutputs).decode


class EngineCoreClient:
    """The core steps by itself. Commands wait here for `flush`, so that a batch arrives whole."""

    def __init__(self, workers: WorkerGroup) -> None:
        """Blocks until the model is loaded."""
        self.workers = workers
        addresses = workers.start()
        self.commands, self.outputs = new_socket(zmq.PUSH), new_socket(zmq.PULL)
        for socket, address in zip((self.commands, self.outputs), addresses, strict=True):
            connect(socket, address)
        self.unsent: list[Command] = []
        self.latest = Stats()
        self.status = EngineStatus()
        self.is_controlling = False
        self.silent_polls = 0  # counted and not timed, so that a pause of this process is no hang of the engine
        self.step()

    def add(self, request: SequenceRequest) -> None:
        if processors := request.params.logits_processors:  # functions need pickle, so they take a call of Ray's
            ray.get(self.workers.driver.store_set.remote(logits_processors_key(request.id), processors))
            request = replace(request, params=copy(request.params))
            request.params.logits_processors = None
        self.unsent.append(request)

    def abort(self, sequence_id: int) -> None:
        self.unsent.append(sequence_id)

    def flush(self, ping: bool = False) -> None:
        if self.unsent or ping:
            commands, self.unsent = self.unsent, []
            self.commands.send(encode(commands))

    def control(self, method: str, *arguments: Any) -> None:
        self.finish_control(self.start_control(method, *arguments))

    def start_control(self, method: str, *arguments: Any) -> Any:
        call = self.workers.driver.call.remote(method, *arguments)
        self.unsent.append(None)
        self.flush()
        self.is_controlling = True
        return call

    def finish_control(self, call: Any) -> None:
        """Any thread may call this. It has the limit of a start, since it may load weights."""
        advice = "A download or a disk has stalled, or a trainer does not send its weights."
        try:
            ((self.status, error),) = self.workers.wait([call], "answer", advice)
        finally:
            self.is_controlling = False
        if error:
            raise error

    def step(self) -> list[SequenceUpdate]:
        """Waits for a step, and gives the updates of all that have ended."""
        self.flush(ping=True)
        while not self.outputs.poll(1000 // POLLS_PER_S):
            self.check_alive()
        updates = []
        while self.outputs.poll(0):
            updates += self.read(self.outputs.recv())
        return updates

    async def run(self, deliver: Callable[[list[SequenceUpdate]], None]) -> None:
        """Passes each step's updates on. It ends only by raising: when a rank fails, dies or hangs."""
        watchdog = asyncio.create_task(self.watch())
        receiver = asyncio.create_task(self.receive(deliver))
        done, _ = await asyncio.wait([watchdog, receiver], return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    async def receive(self, deliver: Callable[[list[SequenceUpdate]], None]) -> None:
        outputs = zmq.asyncio.Socket.from_socket(self.outputs)
        while True:
            deliver(self.read(await outputs.recv()))
            await asyncio.sleep(0)  # `recv` does not yield while messages are waiting

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(1 / POLLS_PER_S)
            self.check_alive()

    def read(self, message: bytes) -> list[SequenceUpdate]:
        outputs = decode(message)
        self.latest, self.silent_polls = outputs.stats, 0
        return outputs.updates

    def check_alive(self) -> None:
        self.silent_polls = 0 if self.is_controlling else self.silent_polls + 1
        if self.silent_polls > 1:
            self.workers.check()
        if self.silent_polls == POLLS_PER_S:
            self.flush(ping=True)  # an idle core is silent until it is asked
        settings = self.workers.settings
        if self.silent_polls >= settings.step_timeout_s * POLLS_PER_S:
            advice = NETWORK_ADVICE if settings.ranks > 1 else "The device may have failed, or the host be swapping."
            raise self.workers.hang(f"No step has ended in {settings.step_timeout_s:g} s (step_timeout_s). {advice}")

    def reset(self) -> None:
        """An interrupt here leaves the core whole, so the aborts that follow are enough."""

    def stats(self) -> Stats:
        return self.latest

    def close(self) -> None:
        self.commands.close()
        self.outputs.close()
