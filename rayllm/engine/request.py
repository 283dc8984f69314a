"""What travels above the engine core: requests and their deltas, sequences and their updates.

A request is one prompt. Each of its choices is a sequence, which is all that the core knows.
"""

from typing import Any, Literal

from msgspec import Struct

from rayllm.engine.control import FIRST_VERSION
from rayllm.engine.params import SamplingParams
from rayllm.engine.step import Adapter, MediaItem, TokenLogprobs

FinishReason = Literal["stop", "length", "abort"]
INTERRUPTED = "The request was aborted by a pause, a sleep or an update of the weights. Send it again."


class Progress(Struct):
    """What a client already has of one choice."""

    token_ids: list[int]
    characters: int
    finished: bool = False


class Request(Struct):
    """A checked prompt. Its parameters hold a seed, and a `max_tokens` that fits the context."""

    id: str
    prompt_token_ids: list[int]
    params: SamplingParams
    resume: list[Progress] = []  # one for each choice, when another engine began the work
    grammar: str | None = None  # the constraint of the parameters, in llguidance's form
    stream: bool = True  # if not, each choice gives one delta, at its end
    adapter: Adapter | None = None
    offline_batch: bool = False  # nobody reads it before its whole batch is done
    priority: int = 0  # a lower one runs first
    media: list[MediaItem] = []


class Delta(Struct, array_like=True, gc=False):
    """What is new in one choice of a request."""

    request_id: str
    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string or id that ended it; None for EOS
    cached_tokens: int = 0
    logprobs: list[TokenLogprobs] | None = None  # one for each token, if asked for
    offsets: list[int] | None = None  # with logprobs: where each token begins in the choice's text
    prompt_logprobs: list[TokenLogprobs] | None = None  # in a request's first delta; from the second token on
    error: str | None = None  # why the request failed; the reason is then "abort"
    queued_s: float = 0.0  # how long the request waited in the engine before it ran
    first_token_ts: float = 0.0  # by `time.monotonic`, where the text was decoded
    reasoning_tokens: int = 0  # how many more of the choice's tokens are known to be its thought
    decode_s: float = 0.0  # from the request's first token to this delta, which holds on any node's clock
    pooled: bytes | None = None  # float32: an embedding, or a classifier's logits
    weight_version: str = FIRST_VERSION  # a replica fills it in

    def extend(self, later: "Delta") -> None:
        """Takes in the next delta of the same choice."""
        self.text += later.text
        self.token_ids += later.token_ids
        self.finish_reason = later.finish_reason
        self.stop_reason = later.stop_reason
        self.error = later.error
        self.reasoning_tokens += later.reasoning_tokens
        if later.logprobs:
            self.logprobs = self.logprobs or []
            self.logprobs += later.logprobs
            self.offsets = self.offsets or []
            self.offsets += later.offsets or []


class SequenceRequest(Struct):
    id: int
    tokens: list[int]  # the prompt, and whatever was generated elsewhere
    prompt_length: int
    params: SamplingParams
    end_token_ids: list[int]  # the stop ids, and the EOS ids unless they are ignored
    group_id: int = 0  # the sequences of a group share blocks even when prefix caching is off
    grammar: str | None = None
    adapter: Adapter | None = None
    offline_batch: bool = False
    priority: int = 0
    media: list[MediaItem] = []
    matcher: Any = None  # the grammar's `Matcher`, which the core adds


class SequenceUpdate(Struct, array_like=True, gc=False):
    id: int
    tokens: list[int]
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None  # all of them, in the first update
    error: str | None = None
    queued_s: float = 0.0
    pooled: bytes | None = None
