"""Turns text or a conversation into token ids, and those into a checked request."""

import random
from copy import copy
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rayllm.config import EngineConfig
from rayllm.engine.checkpoint import Checkpoint
from rayllm.engine.generation.grammar import compile_grammar
from rayllm.engine.generation.tokenizer import Tokenizer, end_of_text_ids
from rayllm.engine.params import (
    MAX_BAD_WORDS,
    SamplingParams,
    check_text,
    check_token_ids,
    is_list,
    require,
)
from rayllm.engine.request import Request
from rayllm.engine.step import Adapter
from rayllm.errors import RequestError, SetupError

MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
MAX_TEXT_TOKENS = 1 << 18  # or twice the context, if that is more
PIECE_CHARACTERS = 1 << 16


class Prompter:
    """Its methods may be called from several threads at once."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer | None, settings: EngineConfig) -> None:
        self.checkpoint = checkpoint
        self.tokenizer = tokenizer
        self.max_logprobs = min(settings.max_logprobs, checkpoint.vocab_size)
        self.max_text_tokens = max(MAX_TEXT_TOKENS, 2 * checkpoint.max_model_len)
        self.download_dir = settings.download_dir
        self.takes_adapters = settings.enable_lora
        self.seeds = random.Random(settings.seed)
        self.own_template = read_template(settings.chat_template)
        given = checkpoint.generation_config
        self.defaults = {name: given[name] for name in MODEL_DEFAULTS if given.get(name) is not None}
        try:
            self.make_params()
        except RequestError as error:
            raise SetupError(f"In generation_config.json of {checkpoint.name}, {error}") from None

    def need_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(f"{field} needs a tokenizer, and skip_tokenizer_init is set.", field)
        return self.tokenizer

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self.check_length(check_text(text, "prompt"), "prompt")
        return self.need_tokenizer("prompt").encode(text, add_special_tokens)

    def check_length(self, text: str, field: str) -> None:
        """Counts a huge text in pieces. To encode it whole takes hundreds of bytes for each character."""
        most, tokens = self.max_text_tokens, 0
        for start in range(0, len(text), PIECE_CHARACTERS) if len(text) > most else ():
            tokens += len(self.need_tokenizer(field).encode(text[start : start + PIECE_CHARACTERS]))
            if tokens > most:
                raise too_long(self.checkpoint.max_model_len, f"it has over {most} tokens, and no more are read", field)

    def chat_template(self, tools: list[dict[str, Any]] | None = None) -> str | None:
        """The template that `encode_chat` uses, if there is one. The first call imports transformers."""
        if self.tokenizer is None:
            return None
        templater = self.tokenizer.templater
        return self.own_template or (templater.get_chat_template(None, tools) if templater.chat_template else None)

    def encode_chat(
        self,
        messages: list[dict[str, Any]],
        *,
        tools: list[dict[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[int]:
        """Only the template adds special tokens. Any that are typed in a message stay text."""
        templater = self.need_tokenizer("messages").templater
        template = chat_template or self.chat_template(tools)
        require(template, "messages", "need a chat template, and this model has none: set chat_template")
        valid = is_list(messages) and messages and all(isinstance(message, dict) for message in messages)
        require(valid, "messages", "must be a list of one message or more")
        options = {
            "tools": tools or None,
            "chat_template": template,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "continue_final_message": continue_final_message,
        }
        variables = chat_template_kwargs or {}
        taken = variables.keys() & signature(templater.apply_chat_template).parameters.keys() - {"documents"}
        require(not taken, "chat_template_kwargs", f"cannot set {', '.join(sorted(taken))}")
        render = partial(templater.apply_chat_template, messages, **options, **variables)
        try:
            self.check_length(render(tokenize=False), "messages")
            return render(sanitize_control_tokens=True, return_dict=False)
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"The chat template refused these messages: {error}", "messages") from error

    def make_params(self, **given: Any) -> SamplingParams:
        """Parameters in which what is missing or None takes the model's default.

        Without `max_tokens`, the reply may fill the context.
        """
        chosen = {name: value for name, value in given.items() if value is not None}
        return SamplingParams(**{"max_tokens": None, **self.defaults, **chosen})

    def make_requests(
        self, prompts: dict[str, Any], params: SamplingParams, adapter: Adapter | None = None
    ) -> list[Request]:
        """Takes the token ids of each prompt, by the id of its request."""
        require(self.takes_adapters or not adapter, "lora_request", "needs enable_lora=True")
        params = replace(params)  # a copy, checked again in case it has been changed
        fitted = {request_id: self.fit_prompt(prompt, params) for request_id, prompt in prompts.items()}
        params.top_k = max(params.top_k, 0)
        for field in ("logprobs", "prompt_logprobs"):
            if (getattr(params, field) or 0) > self.max_logprobs:
                raise RequestError(f"{field} must be at most {self.max_logprobs} (max_logprobs).", field)
        if params.stop:
            self.need_tokenizer("stop")
        self.resolve_token_ids(params)
        grammar = self.take_grammar(params)
        return [
            Request(request_id, prompt, self.params_for(prompt, params), grammar=grammar, adapter=adapter)
            for request_id, prompt in fitted.items()
        ]

    def params_for(self, prompt: list[int], params: SamplingParams) -> SamplingParams:
        own = copy(params)
        room = self.checkpoint.max_model_len - len(prompt)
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
            params.bad_words = None
            params.bad_words_token_ids = self.encode_bad_words(params)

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


def too_long(context: int, detail: str, field: str) -> RequestError:
    """In the words that clients look for."""
    message = f"This model's maximum context length is {context} tokens, and the prompt is too long: {detail}."
    return RequestError(message, field, "context_length_exceeded")


def read_template(template: str | None) -> str | None:
    """Takes a template or its path. Text with no Jinja in it can only have been meant as a path."""
    if template is None or "{{" in template or "{%" in template:
        return template
    try:
        return Path(template).read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise SetupError(f"chat_template is neither a template nor a file that can be read: {error}") from None
