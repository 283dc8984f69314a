"""What can be done to an engine core between steps: pause it, put it to sleep, give it new weights. No torch."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from rayllm.errors import SetupError

if TYPE_CHECKING:
    from rayllm.engine.core import EngineCore

MEMORY_TAGS = ("weights", "kv_cache")
FIRST_VERSION = "0"
UNFINISHED = "Requests are unfinished, and would mix two versions of the weights. Abort them."


class EngineStatus(Struct):
    is_paused: bool = False
    asleep: set[str] = set()  # the tags of the memory that has been given back
    has_weights: bool = True
    weight_version: str = FIRST_VERSION
    num_updates: int = 0

    @property
    def can_step(self) -> bool:
        return self.has_weights and not (self.is_paused or self.asleep)

    @property
    def problem(self) -> str | None:
        """Why a request would wait for ever."""
        if self.asleep:
            return "The engine is asleep. Call wake_up first."
        if not self.has_weights:
            return "The engine has no whole weights, after a failed update or a sleep of level 2. Update them first."
        return None


class Controlled(Protocol):
    """An engine core, in this process or another."""

    status: EngineStatus

    def control(self, method: str, *arguments: Any) -> None:
        """Calls a method of `CoreControl`."""


class CoreControl:
    """Each method runs with no step in flight."""

    def __init__(self, core: "EngineCore") -> None:
        self.core = core
        self.status = core.status
        self.on_all_ranks = core.executor.collective_rpc

    def pause(self) -> None:
        self.status.is_paused = True

    def resume(self) -> None:
        self.status.is_paused = False

    def reset_prefix_cache(self) -> None:
        self.core.scheduler.clear_cache()

    def sleep(self, level: int) -> None:
        """Level 1 moves the weights to host memory, and level 2 discards them. Both discard the cache."""
        check_level(level)
        self.reset_prefix_cache()
        self.status.asleep = set(MEMORY_TAGS)
        self.status.has_weights &= level == 1
        self.on_all_ranks("sleep", self.status.has_weights)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        for tag in check_tags(tags):
            if tag in self.status.asleep:
                self.on_all_ranks("wake_up", tag)
                self.status.asleep.remove(tag)
        self.refresh_graphs()

    def update_weights(self, weights: Any, version: str | None, has_requests: bool) -> None:
        """Only the caller knows of a request that is between two sequences, as a beam search is after each token."""
        self.check_weights(weights, has_requests or self.core.has_sequences)
        self.write_weights(version)

    def check_weights(self, weights: Any, has_requests: bool = False) -> None:
        """A dry run on every rank, so that bad weights change nothing. Good ones stay open for `write_weights`."""
        was_asleep = self.status.asleep == set(MEMORY_TAGS)
        try:
            self.on_all_ranks("open_weights", weights)  # even to refuse them, since a sender waits to be heard
            if has_requests:
                raise SetupError(UNFINISHED)
            self.wake_up(["weights"])
            self.on_all_ranks("check_weights")
        except BaseException:
            self.on_all_ranks("close_weights")
            if was_asleep and "weights" not in self.status.asleep:
                self.sleep(level=1)
            raise

    def write_weights(self, version: str | None) -> None:
        status = self.status
        try:
            if self.core.has_sequences:
                raise SetupError(UNFINISHED)
            self.reset_prefix_cache()
            status.has_weights = False
            self.on_all_ranks("write_weights")
        finally:
            self.on_all_ranks("close_weights")
        status.num_updates += 1
        status.weight_version = str(status.num_updates) if version is None else version
        status.has_weights = True
        self.refresh_graphs()

    def refresh_graphs(self) -> None:
        """A capture runs collectives, so all ranks take part if any needs it."""
        if not self.status.problem and any(self.on_all_ranks("has_stale_graphs")):
            self.on_all_ranks("capture_graphs")


def check_level(level: int) -> None:
    if level not in (1, 2):
        raise SetupError(f"level must be 1, which keeps the weights in host memory, or 2. It is {level!r}.")


def check_tags(tags: Collection[str] | None) -> Collection[str]:
    if tags is not None and not set(tags) <= set(MEMORY_TAGS):
        raise SetupError(f"tags must be a list of {' or '.join(MEMORY_TAGS)}, and is {tags!r}.")
    return MEMORY_TAGS if tags is None else tags
