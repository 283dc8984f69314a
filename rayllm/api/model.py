"""What the API needs of a model, wherever it runs."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Annotated, Protocol

import fastapi

from rayllm.api.errors import UnknownModelError
from rayllm.engine.generation.prompts import Prompter
from rayllm.engine.request import Delta, Request


class Model(Protocol):
    name: str
    prompter: Prompter

    def generate(self, requests: list[Request]) -> AsyncGenerator[list[Delta], None]:
        """Yields what is new until every choice has finished. Closing the generator aborts the work."""

    def problem(self) -> str | None:
        """Says why the model cannot serve, if it cannot. This must not wake it."""


class Catalog:
    """The models that are served."""

    def __init__(self, models: Sequence[Model]) -> None:
        self.models = {model.name: model for model in models}

    def __iter__(self) -> Iterator[Model]:
        return iter(self.models.values())

    def find(self, name: str | None) -> Model:
        """A request that names no model gets the first."""
        if not name:
            return next(iter(self))
        if name not in self.models:
            served = ", ".join(map(repr, self.models))
            raise UnknownModelError(
                f"The model {name[:200]!r} does not exist. Served here: {served}.", "model"
            )
        return self.models[name]


async def get_catalog(request: fastapi.Request) -> Catalog:
    catalog: Catalog = request.app.state.catalog
    return catalog


Models = Annotated[Catalog, fastapi.Depends(get_catalog)]
