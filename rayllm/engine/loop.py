"""Keeps steps in flight, so that the device never waits for the host."""

from collections import deque

from msgspec.structs import asdict

from rayllm.config import EngineConfig
from rayllm.engine.request import SequenceRequest, SequenceUpdate
from rayllm.engine.scheduling.scheduler import Plan, Scheduler, Totals
from rayllm.engine.step import Executor


class Stats(Totals):
    """The totals since the start, and the load now. The counts are of sequences, not of requests."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0  # the share of the device's blocks that running sequences hold
    cache_hit_rate: float = 0.0  # cached_tokens / prompt_tokens


class Loop:
    def __init__(self, executor: Executor, settings: EngineConfig, depth: int = 2) -> None:
        self.executor = executor
        self.depth = depth
        self.scheduler = Scheduler(executor.capacity, settings.enable_prefix_caching, Totals())
        self.in_flight: deque[Plan] = deque()

    def add(self, request: SequenceRequest) -> None:
        self.scheduler.add(request)

    def abort(self, sequence_id: int) -> None:
        """Ends a sequence with no further update. An id that is not known is ignored."""
        self.scheduler.abort(sequence_id)

    @property
    def busy(self) -> bool:
        return bool(self.in_flight or self.scheduler.running or self.scheduler.waiting)

    def step(self) -> list[SequenceUpdate]:
        """Fills the queue of steps, then waits for the oldest."""
        while len(self.in_flight) < self.depth and (plan := self.scheduler.schedule()):
            self.executor.submit(plan.step)
            self.in_flight.append(plan)
        if not self.in_flight:
            return []
        return self.scheduler.confirm(self.in_flight.popleft(), self.executor.collect())

    def reset(self) -> None:
        """Drops every sequence, and the cache: a step that was cut short has published unwritten blocks."""
        self.executor.drain()
        self.in_flight.clear()
        self.scheduler = Scheduler(
            self.executor.capacity, self.scheduler.prefix_caching, self.scheduler.totals
        )

    def stats(self) -> Stats:
        scheduler, totals = self.scheduler, self.scheduler.totals
        return Stats(
            **asdict(totals),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            cache_usage=1 - len(scheduler.cache.device.free) / scheduler.capacity.device_blocks,
            cache_hit_rate=totals.cached_tokens / max(totals.prompt_tokens, 1),
        )
