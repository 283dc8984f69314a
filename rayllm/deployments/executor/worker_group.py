"""The actors of one engine, in its placement group."""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayllm.deployments.executor.placement import Placement
from rayllm.deployments.executor.worker_actor import WorkerActor
from rayllm.errors import SetupError

STACK_TIMEOUT_S = 3


class WorkerGroup:
    def __init__(self, model: str, placement: Placement, group: PlacementGroup) -> None:
        """Starts the actors, without waiting for them."""
        engine, options = placement.engine, placement.worker_options
        size = engine.tensor_parallel_size
        stages = engine.pipeline_parallel_size
        self.ranks: list[Any] = []
        for index in range(engine.ranks):
            # The last stage has the leader, so it takes the first bundle, where the replica is.
            bundle = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=stages - 1 - index // size)
            actor = ray.remote(WorkerActor).options(**options, scheduling_strategy=bundle, max_concurrency=3)
            self.ranks.append(actor.remote(index, placement.threads, size, 0 < options["num_gpus"] < 1))
        self.driver = self.ranks[-size]
        self.followers = [rank for rank in self.ranks if rank is not self.driver]
        store = self.driver.open_store.remote() if self.followers else None
        self.loads = [rank.load.remote(model, engine, store) for rank in self.ranks]
        self.following: list[Any] = []  # calls that end only when a follower fails

    async def ready(self) -> None:
        try:
            await asyncio.gather(*self.loads)
        except RayTaskError as error:
            if isinstance(error.cause, SetupError):
                raise SetupError(str(error.cause)) from None
            raise
        self.following = [follower.follow.remote() for follower in self.followers]
        await first_of(self.driver.drive.remote(self.followers), *self.following)

    async def stacks(self) -> str:
        asked = (asyncio.wait_for(rank.stacks.remote(), STACK_TIMEOUT_S) for rank in self.ranks)
        answers = await asyncio.gather(*asked, return_exceptions=True)
        return "\n".join(
            f"Rank {index} is at:\n{answer}" if isinstance(answer, str) else f"Rank {index} does not answer."
            for index, answer in enumerate(answers)
        )


async def first_of(*awaitables: Any) -> None:
    done, _ = await asyncio.wait(map(asyncio.ensure_future, awaitables), return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()
