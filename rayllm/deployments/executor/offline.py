"""Several ranks for `LLM`: on the Ray that the program has joined, or else on a private one."""

import asyncio
import atexit
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from rayllm.config import EngineConfig
from rayllm.deployments.cluster.local import is_ray_running, private_ray
from rayllm.deployments.messages import Command
from rayllm.engine.core import Stats
from rayllm.engine.request import SequenceRequest, SequenceUpdate
from rayllm.errors import EngineError, SetupError

if TYPE_CHECKING:
    from rayllm.deployments.executor.worker_group import WorkerGroup

PLACEMENT_TIMEOUT_S = 20

own_ray = ExitStack()  # lasts as long as the program, since another `LLM` may be using it


class CrewLoop:
    """The leader's loop, with an actor call for each step. The steps in flight hide its time."""

    def __init__(self, workers: "WorkerGroup") -> None:
        self.workers = workers
        self.commands: list[Command] = []
        self.latest = Stats()
        self.call = None
        self.step()

    def add(self, request: SequenceRequest) -> None:
        self.commands.append(request)

    def abort(self, sequence_id: int) -> None:
        self.commands.append(sequence_id)

    def step(self) -> list[SequenceUpdate]:
        import ray

        if self.call is None:  # else an interrupt left one running, and two must never overlap
            self.call = self.workers.driver.advance.remote(self.commands)
            self.commands = []
        try:
            report = ray.get(ray.wait([self.call, *self.workers.following])[0][0])
        except ray.exceptions.RayError as error:
            raise EngineError(f"A rank has failed, so this engine has stopped. {error}") from error
        self.call, self.latest = None, report.stats
        return report.updates

    def reset(self) -> None:
        """An interrupt here leaves the leader whole, so the aborts that follow are enough."""

    def stats(self) -> Stats:
        return self.latest


@contextmanager
def start_ranks(model: str, settings: EngineConfig) -> Iterator[CrewLoop]:
    if not is_ray_running():
        own_ray.enter_context(private_ray())
        atexit.register(own_ray.close)
    import ray

    from rayllm.deployments.executor.placement import place, shortfall
    from rayllm.deployments.executor.worker_group import WorkerGroup
    from rayllm.deployments.settings import ModelSettings, Resources

    if not ray.is_initialized():
        ray.init("auto")
    gpus = ray.cluster_resources().get("GPU", 0)
    share = settings.gpu_memory_utilization
    shares_a_gpu = settings.device != "cpu" and 0 < gpus < settings.ranks <= 1 / share
    resources = Resources(num_gpus=share if shares_a_gpu else None)
    placement = place(ModelSettings(model=model, engine=settings, resources=resources), gpus > 0, served=False)
    group = ray.util.placement_group(placement.bundles)
    try:
        if not group.wait(PLACEMENT_TIMEOUT_S):
            raise SetupError(shortfall(model, placement.bundles))
        workers = WorkerGroup(model, placement, group)
        with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop of its own
            thread.submit(asyncio.run, workers.ready()).result()
        yield CrewLoop(workers)
    finally:
        if ray.is_initialized():
            ray.util.remove_placement_group(group)
