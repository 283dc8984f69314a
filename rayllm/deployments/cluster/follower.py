"""Keeps a replica or an ingress at its model's `ControlState`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError

from rayllm.api.control_state import ControlState
from rayllm.deployments.cluster.control_board import Ack
from rayllm.deployments.cluster.monitor import monitor_name
from rayllm.errors import EngineError, SetupError

logger = logging.getLogger("ray.serve")

RETRY_S = 0.5

Apply = Callable[[ControlState], Awaitable[int | None]]  # gives `Ack.digest`


class Follower:
    def __init__(self, key: str, apply: Apply) -> None:
        self.key = key
        self.apply = apply
        self.context = serve.get_replica_context()
        self.state = ControlState()
        self.ack = Ack(ray.get_runtime_context().current_actor, serial=-1)

    async def start(self) -> None:
        """Returns once it has caught up. With no monitor yet, nothing can have been changed."""
        with suppress(ValueError, RayActorError):
            await self.follow_once(await self.find_monitor())
        if self.ack.error:
            raise SetupError(self.ack.error)
        self.task = asyncio.create_task(self.keep_following())

    async def find_monitor(self) -> Any:
        return await asyncio.to_thread(ray.get_actor, monitor_name(self.context.app_name))

    async def keep_following(self) -> None:
        while True:
            with suppress(ValueError, RayActorError):  # an ingress is yet to start it, or to start it again
                monitor = await self.find_monitor()
                while True:
                    await self.follow_once(monitor)
            await asyncio.sleep(RETRY_S)

    async def follow_once(self, monitor: Any) -> None:
        state = await monitor.control.remote(self.key, "exchange", self.context.replica_id.unique_id, self.ack)
        if state is None:
            return
        if state.serial < self.ack.serial:
            await monitor.control.remote(self.key, "restore", self.state)
            return
        try:
            self.ack = Ack(self.ack.actor, state.serial, digest=await self.apply(state))
        except Exception as error:
            is_expected = isinstance(error, SetupError | EngineError)
            logger.error("A change to %s failed: %s", self.key, error, exc_info=not is_expected)
            self.ack = Ack(self.ack.actor, state.serial, str(error) if is_expected else repr(error))
        self.state = state
