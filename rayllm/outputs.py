"""What `LLM` gives back. The names and shapes are vLLM's."""

from msgspec import Struct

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

    def finished(self) -> bool:
        return self.finish_reason is not None


class RequestOutput(Struct):
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Logprobs | None] | None = None
    finished: bool = False
    num_cached_tokens: int = 0
    error: str | None = None  # why the request failed, if it did


class BeamSearchSequence(Struct):
    tokens: list[int]  # the prompt's too
    text: str  # the prompt's too
    logprobs: list[Logprobs]
    cum_logprob: float
    finish_reason: str | None


class BeamSearchOutput(Struct):
    sequences: list[BeamSearchSequence]


def begin_output(request: Request, prompt: str | None) -> RequestOutput:
    choices = [CompletionOutput(index) for index in range(request.params.n)]
    return RequestOutput(request.id, prompt, request.prompt_token_ids, choices)


def extend_output(output: RequestOutput, delta: Delta, tokenizer: Tokenizer | None) -> None:
    """Replaces the choice rather than change it, so that an output given out earlier stays as it was."""
    old = output.outputs[delta.index]
    new = CompletionOutput(delta.index, old.text + delta.text, old.token_ids + delta.token_ids)
    new.finish_reason = delta.finish_reason
    new.stop_reason = delta.stop_reason
    if delta.logprobs is not None:
        new.logprobs = (old.logprobs or []) + [to_logprobs(score, tokenizer) for score in delta.logprobs]
        new.cumulative_logprob = sum((score.logprob for score in delta.logprobs), old.cumulative_logprob or 0.0)
    if delta.prompt_logprobs is not None and output.prompt_logprobs is None:
        output.prompt_logprobs = [None, *(to_logprobs(score, tokenizer) for score in delta.prompt_logprobs)]
    output.outputs = [new if choice is old else choice for choice in output.outputs]
    output.num_cached_tokens = delta.cached_tokens
    output.error = delta.error


def to_logprobs(score: TokenLogprobs, tokenizer: Tokenizer | None) -> Logprobs:
    spell = tokenizer.token_text if tokenizer else lambda token: None
    logprobs = {score.token_id: Logprob(score.logprob, score.rank, spell(score.token_id))}
    for rank, (token, logprob) in enumerate(zip(score.top_ids, score.top_logprobs, strict=True), 1):
        logprobs[token] = Logprob(logprob, rank, spell(token))
    return logprobs
