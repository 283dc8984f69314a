"""Brings a replica's engine to the state that an admin has asked for."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rayllm.api.control_state import ControlState, WeightUpdate
from rayllm.config import EngineConfig
from rayllm.deployments.executor.core_client import EngineCoreClient
from rayllm.deployments.replica.sender import Sender
from rayllm.engine.async_control import AsyncControl
from rayllm.engine.checkpoint import open_checkpoint
from rayllm.engine.control import MEMORY_TAGS, EngineStatus
from rayllm.engine.identity import digest_of, weight_files, weights_digest
from rayllm.errors import EngineError, SetupError


class ReplicaControl:
    """An `AsyncEngine`. `identify` gives the fingerprint of an engine on the model's own files, as they are now."""

    def __init__(
        self, core: EngineCoreClient, sender: Sender, settings: EngineConfig, identify: Callable[[], int]
    ) -> None:
        self.core = core
        self.sender = sender
        self.settings = settings.for_other_weights()
        self.identify = identify
        self.first_fingerprint = sender.fingerprint
        self.gate = AsyncControl(self)
        self.applied = ControlState()
        self.weights: WeightUpdate | None = WeightUpdate()  # None if the engine has others than were meant
        self.digest: int | None = None

    async def admit(self) -> None:
        await self.gate.admit()
        if self.weights is None:
            raise EngineError("An update of the weights has failed, and the earlier ones are not back.")

    async def apply(self, state: ControlState) -> int | None:
        """The engine may be at any state, since this also undoes a change that has failed."""
        gate, before, self.applied = self.gate, self.applied, state
        if state.pause_mode and state.pause_mode != before.pause_mode:
            await gate.pause(state.pause_mode)
        needs_weights = "weights" not in state.asleep
        if state.weights != self.weights or (needs_weights and not self.status.has_weights):
            await self.load(state.weights)
        level = 1 if needs_weights else state.sleep_level
        if not state.asleep <= self.status.asleep or (level == 2 and self.status.has_weights):
            await gate.sleep(level, state.sleep_mode)
        if self.status.asleep - state.asleep:
            await gate.wake_up(set(MEMORY_TAGS) - state.asleep)
        if state.cache_resets > before.cache_resets:
            await gate.reset_prefix_cache()
        if gate.is_paused and not state.pause_mode:
            await gate.resume()
        return self.digest

    async def load(self, update: WeightUpdate) -> None:
        if update.path is None:
            with self.gate.held():
                await self.gate.update_weights(None, update.version)
                self.label(update, None, await asyncio.to_thread(self.identify))
            return
        # Hashing is slow, so it comes first, while requests still run. Afterwards only new files need it.
        checkpoint = await asyncio.to_thread(open_checkpoint, update.path, self.settings)
        files = weight_files(checkpoint, self.settings)
        await asyncio.to_thread(weights_digest, checkpoint, self.settings)
        with self.gate.held():
            await self.gate.update_weights(update.path, update.version)
            self.weights = None
            digest = await asyncio.to_thread(weights_digest, checkpoint, self.settings)
            if Path(update.path).expanduser().is_dir() and files != weight_files(checkpoint, self.settings):
                raise SetupError(f"The weights in {update.path} changed while they were loading.")
            if update.digest not in (None, digest):
                raise SetupError(
                    f"{update.path} no longer holds the weights of version {update.version}. "
                    "Write each version to a folder of its own, and update again."
                )
            self.label(update, digest, digest_of([self.first_fingerprint, digest, update.version]))

    def label(self, update: WeightUpdate, digest: int | None, fingerprint: int) -> None:
        self.weights, self.digest = update, digest
        self.sender.fingerprint, self.sender.weight_version = fingerprint, update.version

    @property
    def status(self) -> EngineStatus:
        return self.core.status

    async def control(self, method: str, *arguments: Any) -> None:
        await asyncio.to_thread(self.core.finish_control, self.core.start_control(method, *arguments))

    async def has_requests(self) -> bool:
        return bool(self.sender.calls)

    async def interrupt(self) -> None:
        self.sender.interrupt()
