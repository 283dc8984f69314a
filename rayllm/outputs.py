"""What `LLM` gives back. The names and shapes are vLLM's."""

import time
from typing import Any, Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from rayllm.engine.control import FIRST_VERSION
from rayllm.engine.inputs.tokenizer import Tokenizer
from rayllm.engine.request import Delta, Request
from rayllm.engine.step import TokenLogprobs


class Logprob(Struct, gc=False):
    logprob: float
    rank: int
    decoded_token: str | None


Logprobs = dict[int, Logprob]  # of one position, by token id: the token there, then the likeliest


class CompletionOutput(Struct):
    index: int
    text: str = ""
    token_ids: list[int] = []
    cumulative_logprob: float | None = None
    logprobs: list[Logprobs] | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    message: dict[str, Any] | None = None  # from `LLM.chat`: the text, read as OpenAI's message

    def finished(self) -> bool:
        return self.finish_reason is not None


class RequestMetrics(Struct):
    """`arrival_time` is by the wall clock, and the `_ts` fields by `time.monotonic`. Each is 0 until it is known."""

    arrival_time: float
    queued_ts: float
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    first_token_latency: float = 0.0  # the TTFT, in seconds
    num_generation_tokens: int = 0


class RequestOutput(Struct):
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    metrics: RequestMetrics
    prompt_logprobs: list[Logprobs | None] | None = None
    finished: bool = False
    num_cached_tokens: int = 0
    error: str | None = None  # why the request failed, if it did
    weight_version: str = FIRST_VERSION


class BeamSearchSequence(Struct):
    tokens: list[int]  # the prompt's too
    text: str  # the prompt's too
    logprobs: list[Logprobs]
    cum_logprob: float
    finish_reason: str | None


class BeamSearchOutput(Struct):
    sequences: list[BeamSearchSequence]


class EmbeddingOutput(Struct):
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


class ClassificationOutput(Struct):
    probs: list[float]
    label: str  # the likeliest

    @property
    def num_classes(self) -> int:
        return len(self.probs)


class ScoringOutput(Struct):
    score: float


Pooled = TypeVar("Pooled", EmbeddingOutput, ClassificationOutput, ScoringOutput)


class PoolingRequestOutput(Struct, Generic[Pooled]):
    request_id: str
    prompt_token_ids: list[int]
    outputs: Pooled
    finished: bool = True
    weight_version: str = FIRST_VERSION


def begin_output(request: Request, prompt: str | None, weight_version: str) -> RequestOutput:
    choices = [CompletionOutput(index) for index in range(request.params.n)]
    metrics = RequestMetrics(time.time(), time.monotonic())
    return RequestOutput(request.id, prompt, request.prompt_token_ids, choices, metrics, weight_version=weight_version)


def extend_output(output: RequestOutput, delta: Delta, tokenizer: Tokenizer | None) -> None:
    """Replaces the choice rather than change it, so that an output given out earlier stays as it was."""
    old = output.outputs[delta.index]
    new = CompletionOutput(delta.index, old.text + delta.text, old.token_ids + delta.token_ids)
    new.finish_reason = delta.finish_reason
    new.stop_reason = delta.stop_reason
    if delta.logprobs is not None:
        new.logprobs = (old.logprobs or []) + [to_logprobs(entry, tokenizer) for entry in delta.logprobs]
        new.cumulative_logprob = sum((entry.logprob for entry in delta.logprobs), old.cumulative_logprob or 0.0)
    if delta.prompt_logprobs is not None and output.prompt_logprobs is None:
        output.prompt_logprobs = [None, *(to_logprobs(entry, tokenizer) for entry in delta.prompt_logprobs)]
    output.outputs = [new if choice is old else choice for choice in output.outputs]
    output.num_cached_tokens = delta.cached_tokens
    output.error = delta.error
    record_times(output.metrics, delta)


def record_times(metrics: RequestMetrics, delta: Delta) -> None:
    metrics.last_token_ts = time.monotonic()
    metrics.num_generation_tokens += len(delta.token_ids)
    if not metrics.first_token_ts:
        metrics.scheduled_ts = metrics.queued_ts + delta.queued_s
        metrics.first_token_ts = delta.first_token_ts or metrics.last_token_ts
        metrics.first_token_latency = metrics.first_token_ts - metrics.queued_ts


def take_new(output: RequestOutput) -> RequestOutput:
    """Gives what has come since the last call, and leaves the output empty."""
    new = replace(output, outputs=[one for one in output.outputs if one.token_ids or one.text or one.finished()])
    output.outputs = [CompletionOutput(one.index, cumulative_logprob=one.cumulative_logprob) for one in output.outputs]
    output.prompt_logprobs = None
    return new


def to_logprobs(entry: TokenLogprobs, tokenizer: Tokenizer | None) -> Logprobs:
    decode = tokenizer.token_text if tokenizer else lambda token: None
    logprobs = {entry.token_id: Logprob(entry.logprob, entry.rank, decode(entry.token_id))}
    for rank, (token, logprob) in enumerate(zip(entry.top_ids, entry.top_logprobs, strict=True), 1):
        logprobs[token] = Logprob(logprob, rank, decode(token))
    return logprobs
