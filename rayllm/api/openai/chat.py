"""`/v1/chat/completions`."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Field

from rayllm.api.model import Model, Models
from rayllm.api.openai.body import Fields, GenerationBody
from rayllm.api.openai.shapes import Json, ShapeChoice, choice, envelope, streamed_response, whole_response
from rayllm.api.reply import Reply
from rayllm.api.wire import JsonRoute
from rayllm.engine.request import Delta
from rayllm.errors import RequestError

MAX_MESSAGES = 10_000

router = APIRouter(route_class=JsonRoute)


def join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError('only parts like {"type": "text", "text": "..."} are supported')
    return "\n".join(part["text"] for part in content)


class Message(Fields):
    role: str
    content: Annotated[str, BeforeValidator(join_parts, str | list[dict[str, Any]])] = ""

    def for_template(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        # A template asks whether a key is there, so `tool_calls: []` must not be.
        others = {name: value for name, value in (self.model_extra or {}).items() if value != []}
        return {**others, "role": role, "content": self.content}


class ChatBody(GenerationBody):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=0)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    UNSUPPORTED = GenerationBody.UNSUPPORTED | {
        "logprobs": (False,),
        "top_logprobs": (0,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "chat_template": (),
    }


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, models: Models) -> Response:
    reply = await asyncio.to_thread(prepare, body, models.find(body.model))
    if body.stream:
        head = envelope("chat.completion.chunk", reply)
        return streamed_response(reply, head, chunk_shaper(), body.stream_options)
    return await whole_response(reply, envelope("chat.completion", reply), shape_whole)


def prepare(body: ChatBody, model: Model) -> Reply:
    """Runs in a thread, so that a long conversation stalls no stream."""
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    params = body.sampling_params(model.prompter, max_tokens=max_tokens)
    prompt = model.prompter.encode_chat(
        [message.for_template() for message in body.messages],
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        chat_template_kwargs=body.chat_template_kwargs,
    )
    try:
        return Reply(model, "chatcmpl-", [prompt], params, body.stream)
    except RequestError as error:
        error.field = "messages" if error.field == "prompt" else error.field
        raise


def shape_whole(delta: Delta) -> Json:
    return choice(delta, message={"role": "assistant", "content": delta.text})


def chunk_shaper() -> ShapeChoice:
    """The role goes with a choice's first token: a chunk of its own would pass for that token."""
    begun: set[int] = set()

    def shape(delta: Delta) -> Json:
        if delta.index in begun:
            return choice(delta, delta={"content": delta.text})
        begun.add(delta.index)
        return choice(delta, delta={"role": "assistant", "content": delta.text})

    return shape
