"""Controls an engine while requests keep coming, so that none sees two versions of the weights. No torch."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any, Literal, Protocol, get_args

from rayllm.engine.control import EngineStatus, check_level
from rayllm.errors import EngineError, SetupError

PauseMode = Literal["abort", "wait", "keep"]
POLL_S = 0.005


class AsyncEngine(Protocol):
    @property
    def status(self) -> EngineStatus: ...

    async def control(self, method: str, *arguments: Any) -> None:
        """Calls a method of `CoreControl`."""

    async def has_requests(self) -> bool: ...

    async def interrupt(self) -> None:
        """Ends every request with what it has, and the reason "abort"."""


class AsyncControl:
    """New requests wait at `admit` while the engine is paused, asleep or changing."""

    def __init__(self, engine: AsyncEngine) -> None:
        self.engine = engine
        self.is_paused = False
        self.lock = asyncio.Lock()
        self.holds = 0
        self.is_open = asyncio.Event()
        self.is_open.set()

    async def admit(self) -> None:
        """The caller must hand its request to the engine before it next awaits."""
        while not self.is_open.is_set():
            await self.is_open.wait()
        if problem := self.engine.status.problem:
            raise EngineError(problem)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Within this, no request is admitted."""
        self.holds += 1
        self.is_open.clear()
        try:
            yield
        finally:
            self.holds -= 1
            if not (self.holds or self.is_paused or self.engine.status.asleep):
                self.is_open.set()

    @asynccontextmanager
    async def closed(self) -> AsyncIterator[None]:
        async with self.lock:
            with self.held():
                yield

    async def settle(self, mode: PauseMode) -> None:
        """Deals with the requests that are in the engine. Those that it cannot step would never end."""
        if mode not in get_args(PauseMode):
            raise SetupError(f"mode must be abort, wait or keep, and is {mode!r}.")
        while mode == "wait" and self.engine.status.can_step and await self.engine.has_requests():
            await asyncio.sleep(POLL_S)
        if mode == "abort":
            await self.engine.interrupt()

    async def pause(self, mode: PauseMode, clear_cache: bool = False) -> None:
        async with self.closed():
            await self.settle(mode)
            self.is_paused = True
            await self.engine.control("pause")
            if clear_cache:
                await self.engine.control("reset_prefix_cache")

    async def resume(self) -> None:
        async with self.closed():
            await self.engine.control("resume")
            self.is_paused = False

    async def sleep(self, level: int, mode: PauseMode) -> None:
        check_level(level)
        async with self.closed():
            await self.settle(mode)
            if level == 2:  # they cannot go on with the weights that they began with
                await self.engine.interrupt()
            await self.engine.control("sleep", level)

    async def wake_up(self, tags: Collection[str] | None) -> None:
        async with self.closed():
            await self.engine.control("wake_up", tags)

    async def update_weights(self, weights: Any, version: str | None) -> None:
        """Running requests end on the old weights. Those that a pause has kept are aborted once the dry run passes."""

        async def update(closed: AsyncExitStack) -> None:
            async with closed:
                await self.engine.control("check_weights", weights)
                await self.engine.interrupt()
                await self.engine.control("write_weights", version)

        async with AsyncExitStack() as closed:
            await closed.enter_async_context(self.closed())
            await self.settle("wait")
            # It takes the lock along: if the caller is cancelled, no call may come between the dry run and the write.
            await asyncio.shield(update(closed.pop_all()))

    async def reset_prefix_cache(self) -> None:
        async with self.lock:
            await self.engine.control("reset_prefix_cache")
