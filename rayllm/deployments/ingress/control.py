"""An ingress's end of the admin routes."""

import asyncio
from collections.abc import Callable
from typing import Any

from ray.exceptions import RayActorError, RayTaskError

from rayllm.api.control_state import ControlState
from rayllm.deployments.cluster.follower import Follower
from rayllm.deployments.settings import ModelSettings
from rayllm.engine.adapters import locate
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.errors import EngineError, RequestError, SetupError


class RemoteControl(Follower):
    """An `api.control_state.Control`."""

    def __init__(self, settings: ModelSettings, replicas: Callable[[], dict[str, int]]) -> None:
        super().__init__(settings.control_key, forget_mirrors)
        self.settings = settings
        self.replicas = replicas

    async def change(self, method: str, *arguments: Any) -> ControlState:
        if method == "update_weights" and "RUNNING" not in self.replicas():
            await self.check_folder(arguments[0])
        try:
            monitor = await self.find_monitor()
            await monitor.control.remote(self.key, "restore", self.state)
            return await monitor.control.remote(self.key, "change", method, *arguments)
        except RayTaskError as error:
            raise error.cause from None
        except (ValueError, RayActorError):
            raise EngineError("The monitor, which passes changes on, does not answer. Try again.") from None

    async def check_folder(self, path: str) -> None:
        """No replica is there to refuse a wrong name, with which none could start."""
        try:
            await asyncio.to_thread(open_checkpoint, path, self.settings.engine.for_other_weights())
        except SetupError as error:
            raise RequestError(str(error), "model_path") from None


async def forget_mirrors(state: ControlState) -> None:
    """An adapter may have been loaded again from the same URI."""
    locate.cache_clear()
