"""`/v1/chat/completions`."""

from fastapi import APIRouter, Response
from pydantic import Field

from rayllm.api.body import Json
from rayllm.api.chat_reply import ChatReply
from rayllm.api.errors import known_as
from rayllm.api.model import Models, Target
from rayllm.api.openai.logprobs import LogprobFormatter
from rayllm.api.openai.shapes import OpenAIBody, choice, envelope, streamed_response, whole_response
from rayllm.api.wire import JsonRoute
from rayllm.chat.conversation import Conversation
from rayllm.chat.images import download
from rayllm.chat.messages import Messages
from rayllm.chat.parts import as_message
from rayllm.engine.inputs.grammar import prepare_in_thread
from rayllm.engine.request import Delta
from rayllm.validation import require

router = APIRouter(route_class=JsonRoute)


class ChatFields(Messages):
    def conversation(self, template_source: str | None = None) -> Conversation:
        extra = self.model_extra or {}
        require(not extra.get("chat_template"), "chat_template", "is for the operator to set, in the engine's settings")
        require(not extra.get("functions"), "functions", "is obsolete: send tools")
        require(extra.get("modalities", ["text"]) == ["text"], "modalities", "can only be text")
        return super().conversation(template_source)


class ChatBody(ChatFields, OpenAIBody):
    max_completion_tokens: int | None = Field(None, ge=0)
    thinking_token_budget: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, models: Models) -> Response:
    target = await models.find(body.model, body.priority).open()
    await download(body.images(), target.input_processor)
    reply = await prepare_in_thread(prepare, body, target, constrained=body.may_constrain)
    formatter = LogprobFormatter(reply.target.input_processor.tokenizer, body.return_tokens_as_token_ids)
    begun: set[int] = set()

    def shape(delta: Delta) -> Json:
        shaped = choice(delta, body, formatter)
        message = as_message(reply.read(delta), body.stream)
        # The role goes with a choice's first token: a chunk of its own would pass for that token.
        if delta.index not in begun:
            begun.add(delta.index)
            message["role"] = "assistant"
        if delta.logprobs is not None:
            shaped["logprobs"] = {"content": formatter.for_chat(delta.logprobs)}
        shaped["finish_reason"] = reply.finish_reason(delta)
        return shaped | {"delta" if body.stream else "message": message}

    head = envelope("chat.completion.chunk" if body.stream else "chat.completion", reply)
    if body.return_token_ids:  # a trainer needs exactly what the template made
        head["prompt_token_ids"] = reply.requests[0].prompt_token_ids
        reply.echoes_prompt = True
    if body.stream:
        return streamed_response(reply, head, shape, body.stream_options)
    return await whole_response(reply, head, shape)


def prepare(body: ChatBody, target: Target) -> ChatReply:
    """Runs in a thread, so that a long conversation stalls no stream."""
    require(body.logprobs or not body.top_logprobs, "top_logprobs", "needs logprobs to be true")
    constraint = body.response_format.constraint("response_format")
    with known_as(logprobs="top_logprobs", guided_json="response_format" if constraint else None):
        params = body.sampling_params(
            target.input_processor,
            max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            guided_decoding=constraint,
        )
        return ChatReply(target, "chatcmpl-", body.conversation(), params, body.stream)
