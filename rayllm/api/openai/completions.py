"""`/v1/completions`."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, StrictInt

from rayllm.api.model import Model, Models
from rayllm.api.openai.body import GenerationBody
from rayllm.api.openai.shapes import Json, choice, envelope, streamed_response, whole_response
from rayllm.api.reply import Reply
from rayllm.api.wire import JsonRoute
from rayllm.engine.request import Delta
from rayllm.errors import RequestError

DEFAULT_MAX_TOKENS = 16
MAX_CHOICES_IN_ALL = 1024

router = APIRouter(route_class=JsonRoute)


def as_prompts(value: Any) -> list[Any]:
    """One prompt or several, as a list of prompts."""
    several = isinstance(value, list) and value and isinstance(value[0], str | list)
    prompts = value if several else [value]
    if len(prompts) > MAX_CHOICES_IN_ALL:
        raise ValueError(f"must hold at most {MAX_CHOICES_IN_ALL} prompts")
    for prompt in prompts:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})):
            raise ValueError("must be text, a list of token ids, or a list of either")
        if not prompt:
            raise ValueError("must not be empty")
    return prompts


class CompletionBody(GenerationBody):
    prompt: Annotated[
        list[str | list[StrictInt]], BeforeValidator(as_prompts, str | list[int] | list[str | list[int]])
    ]
    max_tokens: int | None = DEFAULT_MAX_TOKENS
    add_special_tokens: bool = True

    UNSUPPORTED = GenerationBody.UNSUPPORTED | {"logprobs": (), "suffix": ("",)}


@router.post("/v1/completions")
async def create_completion(body: CompletionBody, models: Models) -> Response:
    reply = await asyncio.to_thread(prepare, body, models.find(body.model))
    head = envelope("text_completion", reply)
    if body.stream:
        return streamed_response(reply, head, shape, body.stream_options)
    return await whole_response(reply, head, shape)


def prepare(body: CompletionBody, model: Model) -> Reply:
    """Runs in a thread, so that a long prompt stalls no stream."""
    params = body.sampling_params(model.prompter)
    if len(body.prompt) * params.candidates > MAX_CHOICES_IN_ALL:
        raise RequestError(f"n times the number of prompts must be at most {MAX_CHOICES_IN_ALL}.", "n")
    prompts = [
        model.prompter.encode(prompt, body.add_special_tokens) if isinstance(prompt, str) else prompt
        for prompt in body.prompt
    ]
    return Reply(model, "cmpl-", prompts, params, body.stream)


def shape(delta: Delta) -> Json:
    return choice(delta, text=delta.text)
