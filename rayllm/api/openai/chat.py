"""`/v1/chat/completions`."""

from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from rayllm.api.body import Fields, Json, Many, Text
from rayllm.api.chat_reply import ChatReply
from rayllm.api.errors import known_as
from rayllm.api.model import Models, Target
from rayllm.api.openai.logprobs import Speller
from rayllm.api.openai.shapes import OpenAIBody, choice, envelope, streamed_response, whole_response
from rayllm.api.wire import JsonRoute
from rayllm.chat.conversation import Conversation
from rayllm.chat.messages import replayed_call
from rayllm.chat.parts import Call, Content, Part, Reasoning
from rayllm.chat.tools import Tool
from rayllm.engine.inputs.grammar import prepare_in_thread
from rayllm.engine.request import Delta
from rayllm.validation import require

router = APIRouter(route_class=JsonRoute)


class Function(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    arguments: Any = None  # in a call that is replayed


class FunctionEntry(Fields):
    """A tool, a call of one, or the choice of one."""

    type: Literal["function"] = "function"
    function: Function
    id: str = ""


class Message(Fields):
    role: str
    content: Text = ""
    tool_calls: Many[FunctionEntry] = Field(default_factory=list)

    def for_template(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        calls = [replayed_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        message = {**(self.model_extra or {}), "role": role, "content": self.content}
        # A template asks whether a key is there, so `tool_calls: []` must not be.
        return message | {"tool_calls": calls} if calls else message


class Messages(Fields):
    """The fields that make a prompt."""

    messages: Many[Message] = Field(min_length=1)
    tools: Many[FunctionEntry] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | FunctionEntry = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None

    def conversation(self) -> Conversation:
        extra, chosen = self.model_extra or {}, self.tool_choice
        require(not extra.get("chat_template"), "chat_template", "is for the operator to set, in the engine's settings")
        require(not extra.get("functions"), "functions", "is obsolete: send tools")
        require(extra.get("modalities", ["text"]) == ["text"], "modalities", "can only be text")
        return Conversation(
            messages=[message.for_template() for message in self.messages],
            tools=[Tool(one.function.name, one.function.description, one.function.parameters) for one in self.tools],
            tool_choice=chosen if isinstance(chosen, str) else "named",
            tool_name=None if isinstance(chosen, str) else chosen.function.name,
            parallel_calls=self.parallel_tool_calls,
            template_options=self.model_dump(
                include={"add_generation_prompt", "continue_final_message", "chat_template_kwargs"}
            ),
        )


class ChatBody(Messages, OpenAIBody):
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, models: Models) -> Response:
    target = models.find(body.model, body.priority)
    reply = await prepare_in_thread(prepare, body, target, constrained=body.may_constrain)
    speller = Speller(reply.target.input_processor.tokenizer, body.return_tokens_as_token_ids)
    begun: set[int] = set()

    def shape(delta: Delta) -> Json:
        shaped = choice(delta, body, speller)
        message = shape_message(reply.read(delta), body.stream)
        # The role goes with a choice's first token: a chunk of its own would pass for that token.
        if delta.index not in begun:
            begun.add(delta.index)
            message["role"] = "assistant"
        if delta.logprobs is not None:
            shaped["logprobs"] = {"content": speller.for_chat(delta.logprobs)}
        if reply.ended_with_calls(delta):
            shaped["finish_reason"] = "tool_calls"
        return shaped | {"delta" if body.stream else "message": message}

    if body.stream:
        return streamed_response(reply, envelope("chat.completion.chunk", reply), shape, body.stream_options)
    return await whole_response(reply, envelope("chat.completion", reply), shape)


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


def shape_message(parts: list[Part], stream: bool) -> Json:
    content, thought = ("".join(part.text for part in parts if type(part) is kind) for kind in (Content, Reasoning))
    calls = [shape_call(part, stream) for part in parts if isinstance(part, Call)]
    message: Json = {"content": content or (None if calls or thought else "")}
    return message | ({"reasoning_content": thought} if thought else {}) | ({"tool_calls": calls} if calls else {})


def shape_call(call: Call, stream: bool) -> Json:
    place = {"index": call.index} if stream else {}
    if call.id is None:
        return place | {"function": {"arguments": call.text}}
    return place | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.text}}
