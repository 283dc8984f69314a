"""What the API needs of a model, wherever it runs."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Literal, Protocol

import fastapi

from rayllm.api.context import RequestContext, request_context
from rayllm.api.control_state import Control
from rayllm.api.metrics import ModelMetrics
from rayllm.engine.adapters import open_adapter, open_adapter_in
from rayllm.engine.inputs.processor import InputProcessor
from rayllm.engine.request import Delta, Request
from rayllm.engine.step import Adapter
from rayllm.errors import UnknownModelError

Health = Literal["ok", "starting", "failed"]

adapter_threads = ThreadPoolExecutor(64, "adapter")  # a download must not hold a thread that other requests need


class Model(Protocol):
    name: str
    input_processor: InputProcessor
    metrics: ModelMetrics

    @property
    def adapters(self) -> Mapping[str, str]:
        """Their paths, by name."""

    def generate(self, requests: list[Request]) -> AsyncGenerator[list[Delta], None]:
        """Yields what is new until every choice has finished. Closing the generator aborts the work."""

    # None of these may wake the model.

    def health(self) -> Health: ...

    def problem(self) -> str | None:
        """Says why the model cannot serve, if it cannot."""

    def replicas(self) -> dict[str, int]:
        """How many are in each state."""


class ModelChangedError(Exception):
    """Raised by `generate` before any delta. A redeploy has changed the model, so the request must be made anew."""

    def __init__(self, model: Model) -> None:
        self.model = model  # as it runs now


@dataclass(frozen=True)
class Target:
    """What a client names: a model, or one of its adapters."""

    name: str
    model: Model
    logs_prompts: bool
    priority: int = 0
    context: RequestContext = field(default_factory=RequestContext)
    adapter_path: str | None = None  # of one that was loaded at run time
    adapters_dir: str | None = None  # if the name is MODEL:FOLDER
    adapter: Adapter | None = None  # once it is open

    @property
    def input_processor(self) -> InputProcessor:
        return self.model.input_processor

    def cache_salt(self, requested: str | None) -> str | None:
        """A hit in the prefix cache would tell one key what another has sent."""
        caller = self.context.caller
        return repr((caller.cache_salt, requested)) if caller and caller.cache_salt else requested

    async def open(self) -> "Target":
        """Fetches and hashes the adapter, if it names one."""
        if self.adapters_dir:
            opener = partial(open_adapter_in, self.adapters_dir, self.name.rpartition(":")[2], self.name)
        elif path := self.adapter_path or self.model.adapters.get(self.name):
            opener = partial(open_adapter, self.name, path, token=self.input_processor.hf_token)
        else:
            return self
        opening = adapter_threads.submit(opener, self.input_processor.download_dir)
        return replace(self, adapter=await asyncio.wrap_future(opening))


class Catalog:
    def __init__(self, models: Sequence[Model], log_prompts: bool) -> None:
        self.models = models
        self.aliases: dict[str, str] = {}  # more names for the targets
        self.controls: dict[str, Control] = {}  # by model
        self.adapters_dirs: dict[str, str] = {}  # by model
        self.targets = {
            name: Target(name, model, log_prompts) for model in models for name in (model.name, *model.adapters)
        }

    def find(self, name: str | None, priority: int = 0, tasks: Sequence[str] = ("generate",)) -> Target:
        """A request that names no model gets the first that is made for one of the tasks."""
        able = (one.name for task in tasks for one in self.models if one.input_processor.checkpoint.task == task)
        name = self.aliases.get(name or "", name) or next(able, self.models[0].name)
        if target := self.targets.get(name) or self.find_adapter(name):
            return replace(target, priority=priority, context=request_context())
        served = ", ".join(map(repr, self.targets))
        raise UnknownModelError(f"The model {name!r:.200} does not exist. Served here: {served}.", "model")

    def find_adapter(self, name: str) -> Target | None:
        """One that the config does not list."""
        for model, control in self.controls.items():
            if path := control.state.adapters.get(name):
                return replace(self.targets[model], name=name, adapter_path=path)
        model = name.rpartition(":")[0]
        model = self.aliases.get(model, model)
        directory = self.adapters_dirs.get(model)
        return replace(self.targets[model], name=name, adapters_dir=directory) if directory else None

    @property
    def names(self) -> list[str]:
        """All but those of the folders in an `adapters_dir`."""
        loaded = (name for control in self.controls.values() for name in control.state.adapters)
        return [*dict.fromkeys((*self.targets, *self.aliases, *loaded))]

    def switch_to(self, model: Model) -> None:
        """Has another version of a model take the names that it serves too."""
        for name in self.targets.keys() & {model.name, *model.adapters}:
            self.targets[name] = replace(self.targets[name], model=model)


async def get_catalog(request: fastapi.Request) -> Catalog:
    catalog: Catalog = request.app.state.catalog
    return catalog


Models = Annotated[Catalog, fastapi.Depends(get_catalog)]
