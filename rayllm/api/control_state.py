"""What an admin has asked of a model. Every replica and ingress brings itself to this state, a later one too."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from rayllm.engine.async_control import PauseMode
from rayllm.engine.control import FIRST_VERSION, MEMORY_TAGS
from rayllm.errors import RequestError, UnknownModelError


@dataclass(frozen=True)
class WeightUpdate:
    path: str | None = None  # None for the model's own
    version: str = FIRST_VERSION
    number: int = 0
    digest: int | None = field(default=None, compare=False)  # of its files, once a replica has read them


@dataclass(frozen=True)
class ControlState:
    """Each method is a change, and gives the state after it."""

    serial: int = 0
    weights: WeightUpdate = WeightUpdate()
    pause_mode: PauseMode | None = None
    asleep: frozenset[str] = frozenset()  # memory tags
    sleep_level: int = 1
    sleep_mode: PauseMode = "wait"
    cache_resets: int = 0
    adapters: dict[str, str] = field(default_factory=dict)  # paths by name, beside those of the config

    def update_weights(self, path: str, version: str | None) -> Self:
        number = self.weights.number + 1
        weights = WeightUpdate(path, str(number) if version is None else version, number)
        return replace(self, weights=weights, asleep=self.asleep - {"weights"})

    def pause(self, mode: PauseMode, clear_cache: bool) -> Self:
        return replace(self, pause_mode=mode, cache_resets=self.cache_resets + clear_cache)

    def resume(self) -> Self:
        return replace(self, pause_mode=None)

    def sleep(self, level: int, mode: PauseMode) -> Self:
        return replace(self, asleep=frozenset(MEMORY_TAGS), sleep_level=level, sleep_mode=mode)

    def wake_up(self, tags: list[str] | None) -> Self:
        return replace(self, asleep=self.asleep.difference(tags or MEMORY_TAGS))

    def reset_prefix_cache(self) -> Self:
        return replace(self, cache_resets=self.cache_resets + 1)

    def load_adapter(self, name: str, path: str, in_place: bool) -> Self:
        if name in self.adapters and not in_place:
            raise RequestError(f"The adapter {name!r} is loaded already. Set load_inplace to replace it.", "lora_name")
        return replace(self, adapters=self.adapters | {name: path})

    def unload_adapter(self, name: str) -> Self:
        if name not in self.adapters:
            raise UnknownModelError(f"No adapter {name!r} has been loaded.", "lora_name")
        return replace(self, adapters={other: path for other, path in self.adapters.items() if other != name})


class Control(Protocol):
    """Of one model."""

    state: ControlState

    async def change(self, method: str, *arguments: Any) -> ControlState:
        """Applies a method of `ControlState`, and waits for every replica and ingress. If one fails, all go back."""
