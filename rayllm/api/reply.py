"""Follows the prompts of one HTTP call through a model. Every dialect reads its answer from this."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from secrets import token_hex

from msgspec import msgpack

from rayllm.api.accounting import ReplyAccount
from rayllm.api.model import Target
from rayllm.engine.control import FIRST_VERSION
from rayllm.engine.params import SamplingParams
from rayllm.engine.request import INTERRUPTED, Delta, Request
from rayllm.engine.step import TokenLogprobs
from rayllm.errors import EngineError, RequestError
from rayllm.validation import require

MAX_PARAMETER_BYTES = 16 << 20
MAX_PROMPT_TOKENS = 1 << 22  # of all sequences together
MAX_LOGPROBS = 1 << 21  # of the prompts, and of a reply that is not streamed
LOGPROBS_AT_ONCE = 1 << 16  # more would make one message from the replica slow to decode
INLINE_ITEMS = 2048  # logprobs or echoed tokens, which take a few milliseconds to shape


class Reply:
    """In the deltas that this gives, `index` counts the choices of all the prompts together."""

    def __init__(
        self, target: Target, id_prefix: str, prompts: list[list[int]], params: SamplingParams, stream: bool
    ) -> None:
        assert target.adapter or target.name == target.model.name, "the route must open its target"
        self.id = id_prefix + token_hex(12)
        self.target = target
        self.stream = stream
        numbered = {f"{self.id}-{number}": prompt for number, prompt in enumerate(prompts)}
        self.requests = target.input_processor.make_requests(numbered, params, target.adapter)
        check_size(self.requests)
        alternatives = self.requests[0].params.logprobs
        self.logprobs_per_token = 0 if alternatives is None else alternatives + 1
        max_tokens = params.n * sum(request.params.max_tokens or 0 for request in self.requests)
        for request in self.requests:
            request.priority = target.priority
            request.params.cache_salt = target.cache_salt(params.cache_salt)
            request.stream = stream or max_tokens * self.logprobs_per_token > LOGPROBS_AT_ONCE
        self.first_index = {request.id: number * params.n for number, request in enumerate(self.requests)}
        self.choices = len(prompts) * params.n
        self.prompt_tokens = sum(len(request.prompt_token_ids) for request in self.requests)
        self.completion_tokens = self.reasoning_tokens = 0
        self.cached_by_request: dict[str, int] = {}
        self.prompt_logprobs: dict[str, list[TokenLogprobs]] = {}  # by request
        self.begun: set[int] = set()  # choices
        self.echoes_prompt = False
        self.reports_abort = False  # whether the dialect has a way to say that a reply was aborted
        self.weight_version = FIRST_VERSION  # known from the first delta on
        self.is_slow_to_shape = False  # whether the latest batch is too much work for the event loop

    @property
    def cached_tokens(self) -> int:
        return sum(self.cached_by_request.values())

    def prompt_of(self, delta: Delta) -> list[int]:
        return self.requests[delta.index * len(self.requests) // self.choices].prompt_token_ids

    async def deltas(self) -> AsyncGenerator[list[Delta], None]:
        with ReplyAccount(self) as account:
            async with aclosing(self.target.model.generate(self.requests)) as batches:
                async for batch in batches:
                    self.take_in(batch)
                    account.record(batch)
                    yield batch

    async def whole(self) -> list[Delta]:
        """The choices in order, each as one delta."""
        choices: dict[int, Delta] = {}
        async with aclosing(self.deltas()) as batches:
            async for batch in batches:
                if self.completion_tokens * self.logprobs_per_token > MAX_LOGPROBS:
                    raise RequestError(f"The reply has over {MAX_LOGPROBS} logprobs. Stream it, or ask for fewer.")
                for delta in batch:
                    if choices.setdefault(delta.index, delta) is not delta:
                        choices[delta.index].extend(delta)
        return [choices[index] for index in sorted(choices)]

    def take_in(self, batch: list[Delta]) -> None:
        before, prompt_items = self.completion_tokens, 0
        for delta in batch:
            if delta.error == INTERRUPTED or (
                delta.finish_reason == "abort" and not (delta.error or self.reports_abort)
            ):
                raise EngineError(INTERRUPTED)
            if delta.error:
                raise RequestError(delta.error)
            delta.index += self.first_index[delta.request_id]
            self.completion_tokens += len(delta.token_ids)
            self.reasoning_tokens += delta.reasoning_tokens
            if delta.index not in self.begun:
                prompt_items += self.begin_choice(delta)
        new_logprobs = (self.completion_tokens - before) * self.logprobs_per_token
        self.is_slow_to_shape = prompt_items + new_logprobs > INLINE_ITEMS

    def begin_choice(self, delta: Delta) -> int:
        """Gives a choice's first delta the prompt's logprobs, which travel only once. Returns the items to shape."""
        self.begun.add(delta.index)
        self.weight_version = delta.weight_version
        # A resumed request reports again, and counts its own reply as prompt.
        self.cached_by_request.setdefault(delta.request_id, delta.cached_tokens)
        if delta.prompt_logprobs is not None:
            self.prompt_logprobs[delta.request_id] = delta.prompt_logprobs
        delta.prompt_logprobs = self.prompt_logprobs.get(delta.request_id)
        alternatives = self.requests[0].params.prompt_logprobs
        return len(self.prompt_of(delta)) * (self.echoes_prompt if alternatives is None else alternatives + 1)


def check_size(requests: list[Request]) -> None:
    """Each sequence takes its own copy of the prompt and the parameters to the worker."""
    params, prompt_tokens = requests[0].params, sum(len(request.prompt_token_ids) for request in requests)
    fits = prompt_tokens * params.candidates <= MAX_PROMPT_TOKENS
    require(fits, "n", f"times the tokens of the prompts must be at most {MAX_PROMPT_TOKENS}")
    if params.prompt_logprobs is not None:
        count = prompt_tokens * params.n * (params.prompt_logprobs + 1)
        require(count <= MAX_LOGPROBS, "prompt_logprobs", f"would number {count} in all, and {MAX_LOGPROBS} may")
    sequences = len(requests) * params.candidates
    size = len(msgpack.encode(params)) + len(requests[0].grammar or "")
    require(
        size * sequences <= MAX_PARAMETER_BYTES,
        "n",
        f"and the prompts make {sequences} sequences, each with {size} bytes of stops, token lists and "
        f"grammar. Together they must be at most {MAX_PARAMETER_BYTES >> 20} MiB",
    )
