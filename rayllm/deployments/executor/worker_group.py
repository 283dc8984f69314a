"""The actors of one engine, in its placement group. Every wait for them has a limit."""

import time
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayllm.deployments.executor.placement import Placement
from rayllm.deployments.executor.worker_actor import WorkerActor
from rayllm.errors import EngineError, SetupError
from rayllm.sockets import Address

POLL_S = 1.0
STACK_TIMEOUT_S = 3.0
NETWORK_ADVICE = (
    "The usual causes are a firewall between nodes, a wrong NCCL_SOCKET_IFNAME, and GPUs whose peer access is broken "
    "(try NCCL_P2P_DISABLE=1). NCCL_DEBUG=INFO shows more."
)


class WorkerGroup:
    def __init__(
        self, model: str, placement: Placement, group: PlacementGroup, actor_class: type[WorkerActor] = WorkerActor
    ) -> None:
        """Creates the actors, without waiting for them."""
        self.model = model
        self.placement = placement
        self.settings = settings = placement.engine
        size, stages = settings.tensor_parallel_size, settings.pipeline_parallel_size
        # Each rank may hold a thread of the driver's while it waits for the store.
        options = placement.worker_options | {"max_concurrency": settings.ranks + 3}
        self.ranks: list[Any] = []
        for index in range(settings.ranks):
            # The last stage has the driver, so it takes the first bundle, where the replica is.
            bundle = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=stages - 1 - index // size)
            actor = ray.remote(actor_class).options(**options, scheduling_strategy=bundle)
            self.ranks.append(actor.remote(index, settings))
        self.driver = self.ranks[-size]
        self.running: list[Any] = []  # calls that end only when a rank fails

    def start(self) -> tuple[Address, Address]:
        """Loads the model, and gives the addresses of the engine core."""
        places = self.wait([rank.locate.remote() for rank in self.ranks], "start", "A runtime_env may be installing.")
        calls = [
            rank.init_device.remote(self.placement.threads, gpus_on(node, places))
            for rank, (node, _) in zip(self.ranks, places, strict=True)
        ]
        self.wait(calls, "import torch", "Their disk may be slow.")
        calls = [rank.init_distributed.remote(self.driver) for rank in self.ranks]
        self.wait(calls, "connect", NETWORK_ADVICE, "step_timeout_s" if len(calls) > 1 else "startup_timeout_s")
        calls = [rank.load_model.remote(self.model) for rank in self.ranks]
        self.wait(calls, "load", "A download or a disk has stalled, or the ranks wait for one another in a collective.")
        followers = [rank for rank in self.ranks if rank is not self.driver]
        self.running = [follower.run.remote(is_driver=False) for follower in followers]
        (addresses,) = self.wait([self.driver.start_core.remote(followers)], "connect", NETWORK_ADVICE)
        self.running.append(self.driver.run.remote(is_driver=True))
        return addresses

    def wait(self, calls: list[Any], action: str, advice: str, limit: str = "startup_timeout_s") -> list[Any]:
        """Gives the results. The limit is on time without progress, so a long download passes."""
        limit_s = getattr(self.settings, limit)
        pending, progress, deadline = calls, 0, time.monotonic() + limit_s
        while pending:
            done, pending = ray.wait(pending, timeout=POLL_S)
            self.raise_failure(done)
            self.check()
            if done:
                continue
            if (latest := sum(filter(None, self.ask_all("progress", POLL_S)))) > progress:
                progress, deadline = latest, time.monotonic() + limit_s
            if time.monotonic() >= deadline:
                summary = f"The workers of {self.model} did not {action}, with no progress in {limit_s:g} s ({limit})."
                raise self.hang(f"{summary} {advice}")
        return ray.get(calls)

    def check(self) -> None:
        """Raises if a rank has failed or died."""
        self.raise_failure(ray.wait(self.running, timeout=0)[0] if self.running else [])

    def raise_failure(self, calls: list[Any]) -> None:
        try:
            for call in calls:
                ray.get(call)
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, SetupError):
                raise SetupError(str(error.cause)) from None
            raise EngineError(f"A rank has failed, so this engine has stopped. {error}") from error

    def hang(self, summary: str) -> EngineError:
        """The summary comes last, since a status shows only the last line of an error."""
        stacks = (
            f"Rank {index} does not answer.\n" if stack is None else f"Rank {index} is at:\n{stack}"
            for index, stack in enumerate(self.ask_all("stacks", STACK_TIMEOUT_S))
        )
        return EngineError(f"The engine hangs.\n{''.join(stacks)}{summary}")

    def ask_all(self, method: str, timeout_s: float) -> list[Any]:
        """Gives None for a rank that does not answer in time."""
        calls = [getattr(rank, method).remote() for rank in self.ranks]
        done, _ = ray.wait(calls, num_returns=len(calls), timeout=timeout_s)
        self.raise_failure(done)
        return [ray.get(call) if call in done else None for call in calls]


def gpus_on(node: str, places: list[tuple[str, list[str]]]) -> list[str]:
    return [gpu for other, gpus in places if other == node for gpu in gpus]
