"""`/v1/completions`."""

from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, SkipValidation

from rayllm.api.body import Json
from rayllm.api.errors import known_as
from rayllm.api.model import Models, Target
from rayllm.api.openai.logprobs import LogprobFormatter
from rayllm.api.openai.shapes import OpenAIBody, choice, envelope, streamed_response, whole_response
from rayllm.api.reply import Reply
from rayllm.api.wire import JsonRoute
from rayllm.engine.inputs.grammar import prepare_in_thread
from rayllm.engine.outputs.detokenizer import decode_with_offsets
from rayllm.engine.request import Delta
from rayllm.engine.step import TokenLogprobs
from rayllm.validation import require

DEFAULT_MAX_TOKENS = 16
MAX_CHOICES_IN_ALL = 1024

router = APIRouter(route_class=JsonRoute)


def as_prompts(value: Any) -> list[Any]:
    """One prompt or several, as a list of prompts. The ids are checked later, off the event loop."""
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    prompts = value if several else [value]
    if len(prompts) > MAX_CHOICES_IN_ALL:
        raise ValueError(f"must hold at most {MAX_CHOICES_IN_ALL} prompts")
    if not all(isinstance(prompt, str | list) for prompt in prompts):
        raise ValueError("must be text, a list of token ids, or a list of either")
    if not all(prompts):
        raise ValueError("must not be empty")
    return prompts


class CompletionBody(OpenAIBody):
    prompt: Annotated[
        SkipValidation[list[str | list[int]]],
        BeforeValidator(as_prompts, str | list[int] | list[str | list[int]]),
    ]
    max_tokens: int | None = DEFAULT_MAX_TOKENS
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: int | None = None
    detokenize: bool | None = None


class Shaper:
    def __init__(self, reply: Reply, body: CompletionBody) -> None:
        self.reply = reply
        self.body = body
        self.formatter = LogprobFormatter(reply.target.input_processor.tokenizer, body.return_tokens_as_token_ids)
        self.echoed: dict[int, int] = {}  # by each choice that has begun: the length of its echo

    def __call__(self, delta: Delta) -> Json:
        text, tokens = delta.text, delta.token_ids
        logprobs: list[TokenLogprobs | None] = [*(delta.logprobs or ())]
        offsets: list[int] = []
        is_first = delta.index not in self.echoed
        self.echoed.setdefault(delta.index, 0)
        if self.body.echo and is_first:
            prompt = self.reply.prompt_of(delta)
            tokenizer = self.formatter.tokenizer
            echo, offsets = decode_with_offsets(tokenizer, prompt) if tokenizer else ("", [0] * len(prompt))
            text = echo + text
            tokens = prompt + tokens
            logprobs = [None, *(delta.prompt_logprobs or ()), *logprobs]
            self.echoed[delta.index] = len(echo)
        shaped = choice(delta, self.body, self.formatter) | {"text": text}
        if self.body.return_token_ids and is_first:
            shaped["prompt_token_ids"] = self.reply.prompt_of(delta)
        if delta.offsets is not None:
            offsets += [self.echoed[delta.index] + offset for offset in delta.offsets]
            shaped["logprobs"] = self.formatter.for_completion(tokens, logprobs, offsets)
        return shaped


@router.post("/v1/completions")
async def create_completion(body: CompletionBody, models: Models) -> Response:
    target = await models.find(body.model, body.priority).open()
    reply = await prepare_in_thread(prepare, body, target, constrained=body.may_constrain)
    reply.echoes_prompt = body.echo or body.return_token_ids
    head = envelope("text_completion", reply)
    shape = Shaper(reply, body)
    if body.stream:
        return streamed_response(reply, head, shape, body.stream_options)
    return await whole_response(reply, head, shape)


def prepare(body: CompletionBody, target: Target) -> Reply:
    """Runs in a thread, so that a long prompt stalls no stream."""
    require(not (body.model_extra or {}).get("suffix"), "suffix", "is not supported")
    constraint = body.response_format.constraint("response_format")
    echo_logprobs = {"prompt_logprobs": body.logprobs} if body.echo and body.prompt_logprobs is None else {}
    params = body.sampling_params(target.input_processor, guided_decoding=constraint, **echo_logprobs)
    fits = len(body.prompt) * params.candidates <= MAX_CHOICES_IN_ALL
    require(fits, "n", f"times the number of prompts must be at most {MAX_CHOICES_IN_ALL}")
    prompts = [
        target.input_processor.encode(one, body.add_special_tokens) if isinstance(one, str) else one
        for one in body.prompt
    ]
    with known_as(guided_json="response_format" if constraint else None):
        return Reply(target, "cmpl-", prompts, params, body.stream)
