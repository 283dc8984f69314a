"""Broadcasts the driver's steps to the other ranks: over ZeroMQ, at a tenth of an actor call's cost."""

from collections import deque
from typing import TYPE_CHECKING, Any

import ray
import zmq
from msgspec import msgpack
from msgspec.structs import replace
from ray.exceptions import RayTaskError

from rayllm.deployments.executor.calls import CallQueue
from rayllm.engine.params import SamplingParams
from rayllm.engine.step import Adapter, MediaItem, Step, StepResult
from rayllm.sockets import connect, listen, new_socket

if TYPE_CHECKING:
    from rayllm.engine.worker.worker import Worker

# A step; its sampled tokens, for the stages before the last; or the marker of a `CallQueue`.
Message = Step | list[list[int]] | None
ADDRESS_KEY = "steps"


class DistributedExecutor:
    """An `Executor` for all the ranks, around the driver's worker."""

    def __init__(self, worker: "Worker", followers: list[Any], host: str) -> None:
        self.worker = worker
        self.followers = followers
        self.capacity = worker.capacity
        self.compile_grammar = worker.compile_grammar
        self.encode = msgpack.Encoder().encode
        self.readmitted: deque[set[int]] = deque()  # for each step in flight: slots that later steps have refilled
        self.socket = new_socket(zmq.XPUB)
        self.socket.set(zmq.XPUB_VERBOSE, 1)
        worker.peers.store.set(ADDRESS_KEY, listen(self.socket, host))
        for _ in followers:
            self.socket.recv()  # its subscription

    def submit(self, step: Step) -> None:
        admissions = [replace(one, params=for_followers(one.params), matcher=None) for one in step.admissions]
        self.socket.send(self.encode(replace(step, admissions=admissions)))
        for slots in self.readmitted:
            slots.update(admission.slot for admission in admissions)
        self.readmitted.append(set())
        self.worker.submit(step)

    def collect(self) -> StepResult:
        readmitted = self.readmitted.popleft()
        if self.capacity.stages == 1:
            return self.worker.collect()
        result, outcome = self.worker.collect_with_outcome()
        self.socket.send(self.encode([row for row in outcome if row[0] not in readmitted]))
        return result

    def drain(self) -> None:
        self.worker.drain()
        self.readmitted.clear()

    def collective_rpc(self, method: str, *arguments: Any) -> list[Any]:
        shared = [*map(ray.put, arguments)]  # once for all the followers
        calls = [follower.call.remote(method, *shared) for follower in self.followers]
        self.socket.send(self.encode(None))
        try:
            results = self.worker.collective_rpc(method, *arguments)
        finally:
            ray.wait(calls, num_returns=len(calls))
        return results + [result for own in results_of(calls) for result in own]

    def load_adapter(self, adapter: Adapter) -> None:
        self.load_everywhere("load_adapter", adapter)

    def load_image(self, item: MediaItem) -> None:
        self.load_everywhere("load_image", item)

    def load_everywhere(self, method: str, what: Adapter | MediaItem) -> None:
        loads = [getattr(follower, method).remote(what) for follower in self.followers]
        getattr(self.worker, method)(what)
        results_of(loads)

    def drop_adapter(self, digest: str) -> None:
        self.worker.drop_adapter(digest)
        ray.get([follower.drop_adapter.remote(digest) for follower in self.followers])


def results_of(calls: list[Any]) -> list[Any]:
    try:
        return ray.get(calls)
    except RayTaskError as error:
        raise error.cause from None


def for_followers(params: SamplingParams) -> SamplingParams:
    """They do not sample, so they need only these."""
    return SamplingParams(prompt_logprobs=params.prompt_logprobs, pooling=params.pooling)


def follow_driver(worker: "Worker", calls: CallQueue) -> None:
    driver = new_socket(zmq.SUB)
    driver.subscribe(b"")
    connect(driver, worker.peers.store.get(ADDRESS_KEY))
    decode = msgpack.Decoder(Message).decode
    while True:
        message = decode(driver.recv())
        if isinstance(message, Step):
            worker.submit(message)
        elif message is None:
            calls.run_next(worker.collective_rpc)
        elif message and not worker.peers.ranks.is_last_stage:
            worker.adopt(message)
