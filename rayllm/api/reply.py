"""Follows the prompts of one HTTP call through a model. Every dialect reads its answer from this."""

import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from secrets import token_hex

from msgspec import msgpack

from rayllm.api.model import Target
from rayllm.engine.params import SamplingParams
from rayllm.engine.request import Delta, Request
from rayllm.errors import RequestError
from rayllm.validation import require

logger = logging.getLogger("ray.serve.rayllm")  # under Serve's logger, whose handlers reach the operator

MAX_PARAMETER_BYTES = 16 << 20


class Reply:
    """In the deltas that this gives, `index` counts the choices of all the prompts together."""

    def __init__(
        self, target: Target, id_prefix: str, prompts: list[list[int]], params: SamplingParams, stream: bool
    ) -> None:
        self.id = id_prefix + token_hex(12)
        self.target = target
        self.stream = stream
        self.began = time.monotonic()
        numbered = {f"{self.id}-{number}": prompt for number, prompt in enumerate(prompts)}
        self.requests = target.input_processor.make_requests(numbered, params, target.open_adapter())
        check_weight(self.requests[0], sequences=len(prompts) * params.candidates)
        for request in self.requests:
            request.stream, request.priority = stream, target.priority
        self.first_index = {request.id: number * params.n for number, request in enumerate(self.requests)}
        self.choices = len(prompts) * params.n
        self.prompt_tokens = sum(len(request.prompt_token_ids) for request in self.requests)
        self.completion_tokens = 0
        self.cached_by_request: dict[str, int] = {}
        self.first_token_at: float | None = None

    @property
    def cached_tokens(self) -> int:
        return sum(self.cached_by_request.values())

    def prompt_of(self, delta: Delta) -> list[int]:
        return self.requests[delta.index * len(self.requests) // self.choices].prompt_token_ids

    async def deltas(self) -> AsyncGenerator[list[Delta], None]:
        metrics, ending = self.target.model.metrics, "abandoned"
        metrics.open_sequences += self.choices
        try:
            async with aclosing(self.target.model.generate(self.requests)) as batches:
                async for batch in batches:
                    self.take_in(batch)
                    yield batch
            ending = "answered"
            self.record_success()
        except Exception as error:
            ending = f"failed with {type(error).__name__}"
            raise
        finally:
            metrics.open_sequences -= self.choices
            self.log(ending)

    async def whole(self) -> list[Delta]:
        """The choices in order. Without `stream`, each comes as one delta."""
        choices = [delta async for batch in self.deltas() for delta in batch]
        return sorted(choices, key=lambda delta: delta.index)

    def take_in(self, batch: list[Delta]) -> None:
        metrics, before = self.target.model.metrics, self.completion_tokens
        for delta in batch:
            if delta.error:
                raise RequestError(delta.error)
            delta.index += self.first_index[delta.request_id]
            self.completion_tokens += len(delta.token_ids)
            # A resumed request reports again, and counts its own reply as prompt.
            self.cached_by_request.setdefault(delta.request_id, delta.cached_tokens)
        metrics.count("generation_tokens", self.completion_tokens - before)
        if self.first_token_at is None:
            self.first_token_at = time.monotonic()
            metrics.count("prompt_tokens", self.prompt_tokens)
            metrics.observe("request_queue_time_seconds", batch[0].queued_s)
            if self.stream:
                metrics.observe("time_to_first_token_seconds", self.first_token_at - self.began)

    def record_success(self) -> None:
        metrics, now = self.target.model.metrics, time.monotonic()
        later_tokens = self.completion_tokens / self.choices - 1
        metrics.count("request_success")
        metrics.observe("e2e_request_latency_seconds", now - self.began)
        if self.stream and self.first_token_at and later_tokens > 0:
            metrics.observe("time_per_output_token_seconds", (now - self.first_token_at) / later_tokens)

    def log(self, ending: str) -> None:
        tokenizer, prompts = self.target.input_processor.tokenizer, ""
        if self.target.logs_prompts:  # as Python would write them, so that a line break stays in the line
            ids = [request.prompt_token_ids for request in self.requests]
            prompts = f", prompts {[*map(tokenizer.decode, ids)] if tokenizer else ids!r}"
        logger.info(
            "%s to %s %s in %.2f s: %d prompt tokens (%d cached), %d generated%s",
            *(self.id, self.target.name, ending, time.monotonic() - self.began),
            *(self.prompt_tokens, self.cached_tokens, self.completion_tokens, prompts),
        )


def check_weight(request: Request, sequences: int) -> None:
    """Each sequence takes its own copy of the parameters to the worker, and there to the step loop."""
    size = len(msgpack.encode(request.params)) + len(request.grammar or "")
    require(
        size * sequences <= MAX_PARAMETER_BYTES,
        "n",
        f"and the prompts make {sequences} sequences, each with {size} bytes of stops, token lists and "
        f"grammar. Together they must be at most {MAX_PARAMETER_BYTES >> 20} MiB",
    )
