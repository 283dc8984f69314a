"""`/v1/responses`, without state: a client sends the whole conversation each time."""

import time
from itertools import count
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Field

from rayllm.api.blocks import stream_blocks
from rayllm.api.body import Fields, Format, Json, Many, SamplingBody, Text
from rayllm.api.chat_reply import ChatReply
from rayllm.api.errors import describe, known_as
from rayllm.api.model import Models, Target
from rayllm.api.wire import EventStream, JsonResponse, JsonRoute, named_event
from rayllm.chat.conversation import Conversation
from rayllm.chat.messages import replayed_call
from rayllm.chat.parts import Call, Content, Part
from rayllm.chat.tools import Tool
from rayllm.engine.inputs.grammar import prepare_in_thread
from rayllm.engine.request import Delta
from rayllm.validation import require

STATEFUL = ("previous_response_id", "conversation", "background", "prompt")

router = APIRouter(route_class=JsonRoute)


class Item(Fields):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: str = "user"
    content: Text = ""
    call_id: str = ""
    name: str = ""
    arguments: Any = None
    output: Text = ""


class FlatTool(Fields):
    type: Literal["function"] = "function"
    name: str = Field(min_length=1)
    description: str = ""
    parameters: Json = Field(default_factory=dict)


class TextOptions(Fields):
    format: Format = Format()


def as_items(value: Any) -> Any:
    return [{"content": value}] if isinstance(value, str) else value


class ResponsesBody(SamplingBody):
    input: Annotated[Many[Item], BeforeValidator(as_items, str | list[Item])]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    text: TextOptions = TextOptions()
    tools: Many[FlatTool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | FlatTool = "auto"
    parallel_tool_calls: bool = True

    def messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if item.type == "message":
                messages.append({"role": "system" if item.role == "developer" else item.role, "content": item.content})
            elif item.type == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif item.type == "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                messages[-1].setdefault("tool_calls", []).append(replayed_call(item.call_id, item.name, item.arguments))
        return messages


@router.post("/v1/responses")
async def create_response(body: ResponsesBody, models: Models) -> Response:
    target = models.find(body.model, body.priority)
    reply = await prepare_in_thread(prepare, body, target, constrained=body.may_constrain)
    shapes = ResponseEvents(reply, body)
    if body.stream:
        return EventStream(stream_blocks(reply, shapes), shapes.error)
    (delta,) = await reply.whole()
    return JsonResponse(shapes.response(reply.read(delta), delta))


def prepare(body: ResponsesBody, target: Target) -> ChatReply:
    for field in STATEFUL:
        require(not (body.model_extra or {}).get(field), field, "needs a server that keeps state. Send all as input")
    chosen = body.tool_choice
    constraint = body.text.format.constraint("text.format")
    conversation = Conversation(
        messages=body.messages(),
        tools=[Tool(tool.name, tool.description, tool.parameters) for tool in body.tools],
        tool_choice=chosen if isinstance(chosen, str) else "named",
        tool_name=None if isinstance(chosen, str) else chosen.name,
        parallel_calls=body.parallel_tool_calls,
    )
    params = body.sampling_params(target.input_processor, max_tokens=body.max_output_tokens, guided_decoding=constraint)
    with known_as(messages="input", guided_json="text.format" if constraint else None):
        return ChatReply(target, "resp_", conversation, params, body.stream)


class ResponseEvents:
    """The response, and the events that build it up."""

    def __init__(self, reply: ChatReply, body: ResponsesBody) -> None:
        self.reply = reply
        self.numbers = count()
        echoed = {
            "instructions",
            "max_output_tokens",
            "temperature",
            "top_p",
            "text",
            "tools",
            "tool_choice",
            "parallel_tool_calls",
        }
        self.head = {"id": reply.id, "object": "response", "created_at": int(time.time()), "model": reply.target.name}
        self.head |= body.model_dump(include=echoed, exclude_none=True) | {"store": False, "error": None}

    def response(self, blocks: list[Part], last: Delta) -> Json:
        reply, cut_short = self.reply, last.finish_reason == "length"
        return self.head | {
            "status": "incomplete" if cut_short else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "output": [self.item(index, block) for index, block in enumerate(blocks)],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": reply.cached_tokens},
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def item(self, index: int, block: Part, done: bool = True) -> Json:
        item = {"id": f"{self.reply.id}_{index}", "status": "completed" if done else "in_progress"}
        if isinstance(block, Call):
            return item | {"type": "function_call", "call_id": block.id, "name": block.name, "arguments": block.text}
        kind: Json = (
            {"type": "message", "role": "assistant"}
            if isinstance(block, Content)
            else {"type": "reasoning", "summary": []}
        )
        return item | kind | {"content": [content_part(block)] if done else []}

    def event(self, kind: str, **fields: Any) -> bytes:
        return named_event({"type": f"response.{kind}", "sequence_number": next(self.numbers), **fields})

    def within(self, index: int, kind: str, **fields: Any) -> bytes:
        return self.event(kind, item_id=f"{self.reply.id}_{index}", output_index=index, content_index=0, **fields)

    def begin(self) -> bytes:
        response = self.head | {"status": "in_progress", "output": []}
        return self.event("created", response=response) + self.event("in_progress", response=response)

    def open(self, index: int, block: Part) -> bytes:
        added = self.event("output_item.added", output_index=index, item=self.item(index, block, done=False))
        if isinstance(block, Call):
            return added
        return added + self.within(index, "content_part.added", part=content_part(block))

    def grow(self, index: int, part: Part) -> bytes:
        kind = "function_call_arguments" if isinstance(part, Call) else content_part(part)["type"]
        return self.within(index, f"{kind}.delta", delta=part.text, logprobs=[])

    def close(self, index: int, block: Part) -> bytes:
        if isinstance(block, Call):
            done = self.within(index, "function_call_arguments.done", name=block.name, arguments=block.text)
        else:
            part = content_part(block)
            done = self.within(index, f"{part['type']}.done", text=block.text, logprobs=[])
            done += self.within(index, "content_part.done", part=part)
        return done + self.event("output_item.done", output_index=index, item=self.item(index, block))

    def end(self, blocks: list[Part], last: Delta) -> bytes:
        response = self.response(blocks, last)
        return self.event(response["status"], response=response)

    def error(self, error: Exception) -> bytes:
        failure = {"code": "server_error", "message": describe(error).message}
        return self.event("failed", response=self.head | {"status": "failed", "output": [], "error": failure})


def content_part(block: Part) -> Json:
    if isinstance(block, Content):
        return {"type": "output_text", "text": block.text, "annotations": []}
    return {"type": "reasoning_text", "text": block.text}
