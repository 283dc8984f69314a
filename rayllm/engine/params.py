"""How one request is sampled. Every value is checked here, so none can harm a worker."""

from copy import copy
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from rayllm.validation import check_number, check_text, is_list, require

DEFAULT_MAX_TOKENS = 16
MAX_CHOICES = 128
MAX_STOPS = 256
MAX_BAD_WORDS = 1024
MAX_PHRASE_CHARACTERS = 1024  # of one stop string or bad word
INT32_MAX = 2**31 - 1
LEAST_LOGPROB = -9999.0  # JSON has no infinity

RANGES: dict[str, tuple[type, float, float]] = {
    "n": (int, 1, MAX_CHOICES),
    "best_of": (int, 1, MAX_CHOICES),
    "temperature": (float, 0, 1e6),
    "top_k": (int, -1, INT32_MAX),
    "top_p": (float, 1e-30, 1),
    "min_p": (float, 0, 1),
    "seed": (int, -(2**63), 2**64 - 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 0.01, 100),
    "length_penalty": (float, -10, 10),
    "max_tokens": (int, 0, 2**63 - 1),
    "min_tokens": (int, 0, INT32_MAX),
    "thinking_token_budget": (int, 0, INT32_MAX),
    "truncate_prompt_tokens": (int, -1, INT32_MAX),
    "logprobs": (int, -1, INT32_MAX),
    "prompt_logprobs": (int, -1, INT32_MAX),
}
OPTIONAL = {
    *("best_of", "seed", "max_tokens", "thinking_token_budget"),
    *("truncate_prompt_tokens", "logprobs", "prompt_logprobs"),
}
FLAGS = ("ignore_eos", "include_stop_str_in_output", "detokenize", "skip_special_tokens", "use_beam_search")


class RequestOutputKind(IntEnum):
    """What each output of `AsyncLLM` and `LLMEngine` holds."""

    CUMULATIVE = 0  # the whole reply so far
    DELTA = 1  # what is new since the last
    FINAL_ONLY = 2  # the whole reply, once


class StructuredOutputsParams(Struct, kw_only=True, omit_defaults=True):
    """vLLM's way to set the `guided_*` fields of `SamplingParams`."""

    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool = False


class ReplyMarkers(Struct, frozen=True):
    """What the engine must know of a chat reply's format. It comes from the template, never from a client."""

    think_start: str
    think_end: str
    thinking: bool  # whether the prompt has opened the thought
    closing_token_ids: list[int]  # end a thought that has used its budget
    kept_token_ids: list[int]  # special tokens that the reply's reader needs, so they are never skipped


class Segments(NamedTuple):
    """What the engine must know of a prompt that is pooled."""

    skipped: int = 0  # leading tokens that are not pooled
    second_text: int = 0  # where the tokens of type 1 begin; 0 if there are none


class SamplingParams(Struct, kw_only=True, omit_defaults=True):
    """The controls of one request. `docs/python.md` describes each."""

    n: int = 1
    best_of: int | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    bad_words_token_ids: list[list[int]] | None = None
    logits_processors: list[Any] | None = None

    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None  # the older name

    max_tokens: int | None = DEFAULT_MAX_TOKENS
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    thinking_token_budget: int | None = None
    reply_markers: ReplyMarkers | None = None
    pooling: Segments | None = None  # set for an embedding or a score, never by a client

    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        for field, (kind, low, high) in RANGES.items():
            value = getattr(self, field)
            is_plain = type(value) is kind
            if (is_plain and low <= value <= high) or (value is None and field in OPTIONAL):
                continue
            setattr(self, field, check_number(value, field, kind, low, high))
        for field in FLAGS:
            require(isinstance(getattr(self, field), bool), field, "must be true or false")
        require(isinstance(self.output_kind, RequestOutputKind), "output_kind", "must be a RequestOutputKind")
        self.check_collections()
        self.check_combinations()

    def check_collections(self) -> None:
        if self.stop is not None:
            self.stop = check_phrases(self.stop_strings, "stop", MAX_STOPS)
        if self.bad_words is not None:
            self.bad_words = check_phrases(self.bad_words, "bad_words", MAX_BAD_WORDS)
        if self.logit_bias is not None:
            require(isinstance(self.logit_bias, dict), "logit_bias", "must map token ids to numbers")
            biases = (check_number(bias, "logit_bias", float, -100, 100) for bias in self.logit_bias.values())
            self.logit_bias = dict(zip(self.logit_bias, biases, strict=True))
        if self.logits_processors is not None:
            valid = is_list(self.logits_processors) and all(map(callable, self.logits_processors))
            require(valid, "logits_processors", "must be a list of functions")
        if self.cache_salt is not None:
            check_text(self.cache_salt, "cache_salt")
        for field in ("structured_outputs", "guided_decoding"):
            if (given := getattr(self, field)) is not None and not isinstance(given, StructuredOutputsParams):
                keys = StructuredOutputsParams.__struct_fields__
                valid = isinstance(given, dict) and given.keys() <= set(keys)
                require(valid, field, f"must be a StructuredOutputsParams, or a dict with one of {', '.join(keys)}")
                setattr(self, field, StructuredOutputsParams(**given))

    def check_combinations(self) -> None:
        valid = isinstance(self.early_stopping, bool) or self.early_stopping == "never"
        require(valid, "early_stopping", 'must be true, false or "never"')
        require(self.truncate_prompt_tokens != 0, "truncate_prompt_tokens", "must be positive, or -1")
        require(self.best_of is None or self.best_of >= self.n, "best_of", "must be at least n")
        valid = self.max_tokens is None or self.min_tokens <= self.max_tokens
        require(valid, "min_tokens", "must be at most max_tokens")
        require(self.max_tokens != 0 or not self.use_beam_search, "max_tokens", "must be positive for beams")
        require(self.detokenize or not self.stop, "stop", "needs text, which detokenize=False turns off")

    def clone(self) -> "SamplingParams":
        """A copy with lists of its own. The logits processors themselves are shared, since they may be large."""
        return SamplingParams(**{field: copy(getattr(self, field)) for field in self.__struct_fields__})

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else [] if self.stop is None else self.stop

    @property
    def candidates(self) -> int:
        """How many sequences are sampled, or how many beams are kept, to give `n` choices."""
        return self.best_of or self.n


class BeamSearchParams(Struct):
    """vLLM's way to ask `LLM.beam_search` for `use_beam_search`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # accepted; beams are chosen, not sampled
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False

    def sampling_params(self) -> SamplingParams:
        shared = {name: getattr(self, name) for name in self.__struct_fields__ if name != "beam_width"}
        return SamplingParams(n=self.beam_width, use_beam_search=True, logprobs=0, **shared)


def check_phrases(phrases: Any, field: str, limit: int) -> list[str]:
    require(is_list(phrases) and len(phrases) <= limit, field, f"must be a list of at most {limit} strings")
    for phrase in phrases:
        fits = 0 < len(check_text(phrase, field)) <= MAX_PHRASE_CHARACTERS
        require(fits, field, f"takes strings of 1 to {MAX_PHRASE_CHARACTERS} characters")
    return list(phrases)
