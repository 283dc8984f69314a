"""Where the monitor keeps a model's `ControlState`, and learns that every replica and ingress has reached it."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnavailableError

from rayllm.api.control_state import ControlState
from rayllm.errors import RequestError

LONG_POLL_S = 5.0
CHECK_S = 0.5


@dataclass(frozen=True)
class Ack:
    """How far one follower has come."""

    actor: Any
    serial: int
    error: str | None = None  # why it did not reach that state
    digest: int | None = None  # of the updated weights that it has


class ControlBoard:
    def __init__(self) -> None:
        self.state = ControlState()
        self.acks: dict[str, Ack] = {}  # by the follower's id
        self.news = asyncio.Condition()
        self.changing = asyncio.Lock()

    async def exchange(self, origin: str, ack: Ack) -> ControlState | None:
        """Gives the state once it is another than the follower's, or None after a while."""
        async with self.news:
            self.acks[origin] = ack
            weights = self.state.weights
            if ack.serial == self.state.serial and weights.digest is None:
                self.state = replace(self.state, weights=replace(weights, digest=ack.digest))
            self.news.notify_all()
            with suppress(TimeoutError):
                async with asyncio.timeout(LONG_POLL_S):
                    await self.news.wait_for(lambda: self.state.serial != ack.serial)
                    return self.state
        return None

    async def restore(self, state: ControlState) -> None:
        """A monitor that has been replaced learns the state from its followers."""
        async with self.news:
            if state.serial > self.state.serial:
                self.state = state
                self.news.notify_all()

    async def change(self, method: str, *arguments: Any) -> ControlState:
        async with self.changing:
            before = self.state
            if error := await self.publish(getattr(before, method)(*arguments)):
                if second := await self.publish(before):
                    error += f" Going back failed too: {second}"
                raise RequestError(error)
            return self.state

    async def publish(self, state: ControlState) -> str | None:
        """Waits for every follower that lives. Gives what went wrong, if anything did."""
        await self.restore(replace(state, serial=self.state.serial + 1))
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(CHECK_S), self.news:
                    await self.news.wait_for(lambda: not self.behind())
                    break
            await asyncio.gather(*map(self.forget_if_dead, self.behind()))
        if error := next((ack.error for ack in self.acks.values() if ack.error), None):
            return error
        if len({ack.digest for ack in self.acks.values()} - {None}) > 1:
            return f"The replicas read different files at {state.weights.path}. Is it one shared folder?"
        return None

    def behind(self) -> list[str]:
        return [origin for origin, ack in self.acks.items() if ack.serial < self.state.serial]

    async def forget_if_dead(self, origin: str) -> None:
        try:
            await asyncio.wait_for(self.acks[origin].actor.__ray_ready__.remote(), CHECK_S)
        except ActorDiedError:
            del self.acks[origin]
        except (TimeoutError, ActorUnavailableError):
            pass
