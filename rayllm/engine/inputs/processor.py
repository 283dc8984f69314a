"""Turns prompts and their parameters into checked requests."""

import random
from collections.abc import Sequence
from copy import copy
from typing import Any

from msgspec.structs import replace

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.inputs.encoding import Encoder, too_long
from rayllm.engine.inputs.grammar import compile_grammar
from rayllm.engine.inputs.images import ImageProcessor, Picture
from rayllm.engine.inputs.tokenizer import Tokenizer, end_of_text_ids
from rayllm.engine.params import MAX_BAD_WORDS, SamplingParams
from rayllm.engine.request import Request
from rayllm.engine.step import Adapter
from rayllm.errors import RequestError, SetupError
from rayllm.validation import check_token_ids, is_list, require

MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
USES = {
    "generate": "Use /v1/chat/completions, or `LLM.generate`.",
    "embed": "Use /v1/embeddings, or `LLM.embed`.",
    "classify": "Use /classify, or `LLM.classify`.",
    "score": "Use /v1/rerank, or `LLM.score`.",
}


class InputProcessor(Encoder):
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer | None, settings: EngineConfig) -> None:
        super().__init__(checkpoint, tokenizer, settings.chat_template)
        self.template_defaults = settings.default_chat_template_kwargs
        if checkpoint.vision and tokenizer:
            self.images = ImageProcessor(checkpoint.vision, tokenizer, settings.limit_mm_per_prompt.image)
        self.allowed_media_domains = settings.allowed_media_domains
        vocab_size = checkpoint.vocab_size
        self.max_logprobs = vocab_size if settings.max_logprobs == -1 else min(settings.max_logprobs, vocab_size)
        self.max_new_tokens = settings.override_generation_config.max_new_tokens or checkpoint.max_model_len
        self.download_dir = settings.download_dir
        self.hf_token = settings.hf_token
        self.takes_adapters = settings.enable_lora
        self.seeds = random.Random(settings.seed)
        given = checkpoint.generation_config
        self.defaults = {name: given[name] for name in MODEL_DEFAULTS if given.get(name) is not None}
        try:
            SamplingParams(**self.defaults)
        except RequestError as error:
            raise SetupError(f"In generation_config.json of {checkpoint.name}, {error}") from None

    def need_generation(self) -> None:
        if pooling := self.checkpoint.pooling:
            raise RequestError(f"This model is {pooling.noun}, and cannot generate text. {USES[pooling.task]}", "model")

    def make_params(self, **given: Any) -> SamplingParams:
        """Parameters in which what is missing or None takes the model's default.

        Without `max_tokens`, the reply may fill the context.
        """
        self.need_generation()
        chosen = {name: value for name, value in given.items() if value is not None}
        return SamplingParams(**{"max_tokens": None, **self.defaults, **chosen})

    def make_requests(
        self, prompts: dict[str, Any], params: SamplingParams, adapter: Adapter | None = None
    ) -> list[Request]:
        """Takes the token ids of each prompt, by the id of its request."""
        if not params.pooling:
            self.need_generation()
        require(self.takes_adapters or not adapter, "lora_request", "needs enable_lora=True")
        params = replace(params)  # a copy, checked again in case it has been changed
        fitted = {request_id: self.fit_prompt(prompt, params) for request_id, prompt in prompts.items()}
        params.top_k = max(params.top_k, 0)
        for field in ("logprobs", "prompt_logprobs"):
            if getattr(params, field) == -1:
                setattr(params, field, self.checkpoint.vocab_size)
            if (getattr(params, field) or 0) > self.max_logprobs:
                raise RequestError(f"{field} must be at most {self.max_logprobs} (max_logprobs).", field)
        is_chat = params.reply_markers and params.detokenize
        require(params.thinking_token_budget is None or is_chat, "thinking_token_budget", "needs a chat, and its text")
        if params.stop:
            self.need_tokenizer("stop")
        self.resolve_token_ids(params)
        grammar = self.take_grammar(params)
        return [
            Request(request_id, prompt, self.params_for(prompt, params), grammar=grammar, adapter=adapter)
            for request_id, prompt in fitted.items()
        ]

    def attach_images(self, request: Request, pictures: Sequence[Picture]) -> None:
        if pictures:
            is_truncated = bool(request.params.truncate_prompt_tokens)
            request.media = self.need_images(len(pictures)).locate(request.prompt_token_ids, pictures, is_truncated)

    def params_for(self, prompt: list[int], params: SamplingParams) -> SamplingParams:
        own = copy(params)
        room = min(self.checkpoint.max_model_len - len(prompt), self.max_new_tokens)
        own.max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        own.min_tokens = min(params.min_tokens, own.max_tokens)
        if own.seed is None:
            own.seed = self.seeds.getrandbits(63)
        return own

    def fit_prompt(self, prompt: Any, params: SamplingParams) -> list[int]:
        require(is_list(prompt), "prompt", "must be a list of token ids")
        require(len(prompt), "prompt", "must not be empty")
        context = self.checkpoint.max_model_len
        longest = context if params.max_tokens == 0 else context - 1
        if keep := params.truncate_prompt_tokens:
            prompt = prompt[-(longest if keep == -1 else keep) :]
        if len(prompt) > longest:
            raise too_long(context, f"it has {len(prompt)} tokens, and at most {longest} fit", "prompt")
        return check_token_ids(prompt, "prompt", self.checkpoint.vocab_size)

    def resolve_token_ids(self, params: SamplingParams) -> None:
        """Checks every token id in the parameters, and turns the bad words into ids."""
        vocab_size = self.checkpoint.vocab_size
        for field in ("stop_token_ids", "allowed_token_ids"):
            if (given := getattr(params, field)) is not None:
                setattr(params, field, sorted(set(check_token_ids(given, field, vocab_size))))
        require(params.allowed_token_ids != [], "allowed_token_ids", "must not be empty")
        if params.logit_bias:
            token_ids = check_token_ids(list(params.logit_bias), "logit_bias", vocab_size)
            params.logit_bias = dict(zip(token_ids, params.logit_bias.values(), strict=True))
        if params.bad_words or params.bad_words_token_ids is not None:
            params.bad_words_token_ids = self.encode_bad_words(params)
            params.bad_words = None

    def encode_bad_words(self, params: SamplingParams) -> list[list[int]]:
        field = "bad_words_token_ids"
        given = params.bad_words_token_ids or []
        require(is_list(given) and len(given) <= MAX_BAD_WORDS, field, f"takes {MAX_BAD_WORDS} lists at most")
        words = [check_token_ids(word, field, self.checkpoint.vocab_size) for word in given]
        # A word is spelt with other tokens at the start of a line than after a space.
        for word in params.bad_words or ():
            for spelling in {word, word.lstrip() or word, " " + word.lstrip()}:
                token_ids = self.need_tokenizer("bad_words").encode(spelling, add_special_tokens=False)
                words.append(check_token_ids(token_ids, "bad_words", self.checkpoint.vocab_size))
        return sorted(filter(None, words))

    def take_grammar(self, params: SamplingParams) -> str | None:
        """Moves the constraint out of the parameters, where it could be any Python object."""
        grammar = compile_grammar(params)
        if grammar:
            tokenizer = self.need_tokenizer("Structured output")
            if not end_of_text_ids(self.checkpoint, tokenizer):
                raise RequestError("Structured output needs an EOS token, and this model has none.")
        params.guided_json = params.guided_regex = params.guided_choice = params.guided_grammar = None
        params.structured_outputs = params.guided_decoding = None
        return grammar
