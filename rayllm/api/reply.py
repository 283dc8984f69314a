"""Follows the prompts of one HTTP call through a model. Every dialect reads its answer from this."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from secrets import token_hex

from rayllm.api.model import Model
from rayllm.engine.params import SamplingParams
from rayllm.engine.request import Delta
from rayllm.errors import RequestError


class Reply:
    """In the deltas that this gives, `index` counts the choices of all the prompts together."""

    def __init__(
        self, model: Model, id_prefix: str, prompts: list[list[int]], params: SamplingParams, stream: bool
    ) -> None:
        self.id = id_prefix + token_hex(12)
        self.model = model
        self.requests = [
            model.prompter.make_request(f"{self.id}-{number}", prompt, params)
            for number, prompt in enumerate(prompts)
        ]
        for request in self.requests:
            request.stream = stream
        self.first_index = {request.id: number * params.n for number, request in enumerate(self.requests)}
        self.prompt_tokens = sum(len(request.prompt_token_ids) for request in self.requests)
        self.completion_tokens = 0
        self.cached_by_request: dict[str, int] = {}

    @property
    def cached_tokens(self) -> int:
        return sum(self.cached_by_request.values())

    async def deltas(self) -> AsyncGenerator[list[Delta], None]:
        async with aclosing(self.model.generate(self.requests)) as batches:
            async for batch in batches:
                for delta in batch:
                    if delta.error:
                        raise RequestError(delta.error)
                    delta.index += self.first_index[delta.request_id]
                    self.completion_tokens += len(delta.token_ids)
                    # A resumed request reports again, and counts its own reply as prompt.
                    self.cached_by_request.setdefault(delta.request_id, delta.cached_tokens)
                yield batch

    async def whole(self) -> list[Delta]:
        """The choices in order. Without `stream`, each comes as one delta."""
        choices = [delta async for batch in self.deltas() for delta in batch]
        return sorted(choices, key=lambda delta: delta.index)
