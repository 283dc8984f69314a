"""Anthropic's `/v1/messages`."""

import asyncio
import json
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Field

from rayllm.api.blocks import stream_blocks
from rayllm.api.body import Fields, Format, Json, Many, SamplingBody, Text
from rayllm.api.chat_reply import ChatReply
from rayllm.api.errors import anthropic_error, describe, known_as
from rayllm.api.model import Models, Target
from rayllm.api.wire import EventStream, JsonResponse, JsonRoute, named_event
from rayllm.chat.conversation import Conversation
from rayllm.chat.messages import replayed_call
from rayllm.chat.parts import Call, Content, Part
from rayllm.chat.tools import Tool
from rayllm.engine.inputs.grammar import prepare_in_thread
from rayllm.engine.request import Delta

TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "named"}

router = APIRouter(route_class=JsonRoute)


class Block(Fields):
    type: Literal["text", "tool_use", "tool_result", "thinking", "redacted_thinking"]
    text: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: Text = ""


def as_blocks(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Block], BeforeValidator(as_blocks, str | list[Block])]

    def for_template(self) -> list[Json]:
        results = [
            {"role": "tool", "tool_call_id": b.tool_use_id, "content": b.content}
            for b in self.content
            if b.type == "tool_result"
        ]
        calls = [replayed_call(b.id, b.name, b.input) for b in self.content if b.type == "tool_use"]
        own: Json = {"role": self.role, "content": "\n".join(b.text for b in self.content if b.type == "text")}
        if calls:
            own["tool_calls"] = calls
        return [*results, own] if calls or own["content"] or not results else results


class AnthropicTool(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    input_schema: Json


class ToolChoice(Fields):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputConfig(Fields):
    format: Format = Format()


class CountBody(Fields):
    model: str | None = None
    messages: Many[Turn] = Field(min_length=1)
    system: Text = ""
    tools: Many[AnthropicTool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()

    def conversation(self) -> Conversation:
        system: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        return Conversation(
            messages=system + [message for turn in self.messages for message in turn.for_template()],
            tools=[Tool(tool.name, tool.description, tool.input_schema) for tool in self.tools],
            tool_choice=TOOL_CHOICES[self.tool_choice.type],
            tool_name=self.tool_choice.name,
            parallel_calls=not self.tool_choice.disable_parallel_tool_use,
            template_options={"continue_final_message": self.messages[-1].role == "assistant"},
        )


class MessagesBody(CountBody, SamplingBody):
    max_tokens: int | None = None
    stop_sequences: Many[str] | None = None
    output_config: OutputConfig = OutputConfig()


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountBody, models: Models) -> Response:
    input_processor = models.find(body.model).input_processor
    prompt, _ = await asyncio.to_thread(lambda: body.conversation().encode(input_processor))
    return JsonResponse({"input_tokens": len(prompt)})


@router.post("/v1/messages")
async def create_message(body: MessagesBody, models: Models) -> Response:
    target = models.find(body.model, body.priority)
    reply = await prepare_in_thread(prepare, body, target, constrained=body.may_constrain)
    shapes = MessageEvents(reply)
    if body.stream:
        return EventStream(stream_blocks(reply, shapes), lambda error: named_event(anthropic_error(describe(error))))
    (delta,) = await reply.whole()
    return JsonResponse(shapes.message([*map(shape_block, reply.read(delta))]) | shapes.ending(delta))


def prepare(body: MessagesBody, target: Target) -> ChatReply:
    constraint = body.output_config.format.constraint("output_config.format")
    with known_as(stop="stop_sequences", guided_json="output_config.format" if constraint else None):
        params = body.sampling_params(target.input_processor, stop=body.stop_sequences, guided_decoding=constraint)
        return ChatReply(target, "msg_", body.conversation(), params, body.stream)


class MessageEvents:
    """The message, and the events that build it up."""

    def __init__(self, reply: ChatReply) -> None:
        self.reply = reply

    def message(self, content: list[Json]) -> Json:
        head = {"id": self.reply.id, "type": "message", "role": "assistant", "model": self.reply.target.name}
        return head | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": self.usage()}

    def usage(self) -> Json:
        reply = self.reply
        uncached = reply.prompt_tokens - reply.cached_tokens
        return {
            "input_tokens": uncached,
            "cache_read_input_tokens": reply.cached_tokens,
            "output_tokens": reply.completion_tokens,
        }

    def ending(self, last: Delta) -> Json:
        if isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        natural = "tool_use" if self.reply.ended_with_calls(last) else "end_turn"
        return {"stop_reason": "max_tokens" if last.finish_reason == "length" else natural, "stop_sequence": None}

    def begin(self) -> bytes:
        return named_event({"type": "message_start", "message": self.message([])})

    def open(self, index: int, block: Part) -> bytes:
        return named_event({"type": "content_block_start", "index": index, "content_block": shape_block(block)})

    def grow(self, index: int, part: Part) -> bytes:
        kind = "text" if isinstance(part, Content) else "thinking"
        delta = (
            {"type": "input_json_delta", "partial_json": part.text}
            if isinstance(part, Call)
            else {"type": f"{kind}_delta", kind: part.text}
        )
        return named_event({"type": "content_block_delta", "index": index, "delta": delta})

    def close(self, index: int, block: Part) -> bytes:
        return named_event({"type": "content_block_stop", "index": index})

    def end(self, blocks: list[Part], last: Delta) -> bytes:
        ending = named_event({"type": "message_delta", "delta": self.ending(last), "usage": self.usage()})
        return ending + named_event({"type": "message_stop"})


def shape_block(block: Part) -> Json:
    if isinstance(block, Content):
        return {"type": "text", "text": block.text}
    if not isinstance(block, Call):
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    try:
        arguments = json.loads(block.text)
    except (ValueError, RecursionError):  # not begun, or cut short
        arguments = {}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
