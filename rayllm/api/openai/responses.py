"""`/v1/responses`. A client sends the whole conversation each time, in which an id may stand for an earlier output."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import count
from typing import Any

from fastapi import APIRouter, Request, Response

from rayllm.api.blocks import stream_blocks
from rayllm.api.chat_reply import ChatReply
from rayllm.api.errors import describe, known_as
from rayllm.api.model import Models, Target
from rayllm.api.openai.references import resolve_references, store_items
from rayllm.api.openai.responses_input import ResponsesBody
from rayllm.api.wire import EventStream, JsonResponse, JsonRoute, named_event
from rayllm.chat.images import download
from rayllm.chat.parts import Call, Content, Json, Part, as_object
from rayllm.engine.inputs.grammar import prepare_in_thread
from rayllm.engine.request import Delta
from rayllm.validation import require

STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
ECHOED = {
    *("instructions", "max_output_tokens", "temperature", "top_p", "text", "reasoning"),
    *("tools", "tool_choice", "parallel_tool_calls"),
}
CALL_EVENTS = {"function_call": "function_call_arguments", "custom_tool_call": "custom_tool_call_input"}

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/responses")
async def create_response(body: ResponsesBody, models: Models, request: Request) -> Response:
    target = await models.find(body.model, body.priority).open()
    body.input = await resolve_references(store := request.app.state.item_store, body.input)
    await download(body.images(), target.input_processor)
    reply = await prepare_in_thread(prepare, body, target, constrained=body.may_constrain)
    shapes = ResponseEvents(reply, body)

    async def store_output() -> None:
        """Before the client has the end, since its next request may reach another ingress."""
        if body.store and shapes.output:
            await store_items(store, shapes.output)

    async def events() -> AsyncGenerator[bytes, None]:
        async with aclosing(stream_blocks(reply, shapes)) as chunks:
            async for chunk in chunks:
                await store_output()
                yield chunk

    if body.stream:
        return EventStream(events(), shapes.error)
    (delta,) = await reply.whole()
    response = shapes.response(reply.read(delta), delta)
    await store_output()
    return JsonResponse(response)


def prepare(body: ResponsesBody, target: Target) -> ChatReply:
    for field in STATEFUL:
        require(not (body.model_extra or {}).get(field), field, "needs a server that keeps state. Send all as input")
    constraint = body.text.format.constraint("text.format")
    params = body.sampling_params(target.input_processor, max_tokens=body.max_output_tokens, guided_decoding=constraint)
    with known_as(messages="input", guided_json="text.format" if constraint else None):
        return ChatReply(target, "resp_", body.conversation(), params, body.stream)


class ResponseEvents:
    """The response, and the events that build it up."""

    def __init__(self, reply: ChatReply, body: ResponsesBody) -> None:
        self.reply = reply
        self.tools = body.known_tools
        self.numbers = count()
        self.call_kind = ""  # the type of the call that is open
        self.output: list[Json] = []  # once the reply has ended
        self.head = {"id": reply.id, "object": "response", "created_at": int(time.time()), "model": reply.target.name}
        self.head |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "error": None}
        self.head |= body.model_dump(include=ECHOED, exclude_unset=True, exclude_none=True) | {"store": body.store}

    def response(self, blocks: list[Part], last: Delta) -> Json:
        reply, status = self.reply, self.status(last)
        statuses = [*["completed"] * (len(blocks) - 1), self.status(last, blocks[-1]) if blocks else status]
        self.output = [*map(self.item, count(), blocks, statuses)]
        return self.head | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "weight_version": reply.weight_version,
            "output": self.output,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def status(self, last: Delta | None, block: Part | None = None) -> str:
        """Of the response, or of the block that ends it."""
        is_cut = last is not None and self.reply.finish_reason(last) == "length"
        is_whole_call = isinstance(block, Call) and not self.reply.readers[0].call_is_cut
        return "incomplete" if is_cut and not is_whole_call else "completed"

    def item(self, index: int, block: Part, status: str) -> Json:
        item = {"id": f"{self.reply.id}_{index}", "status": status}
        if isinstance(block, Call):
            _, fields = self.tools[block.name or ""]
            value = as_object(block.text) if fields["type"] == "tool_search_call" else block.text
            return item | fields | {"call_id": block.id, "input" if block.custom else "arguments": value}
        kind: Json = (
            {"type": "message", "role": "assistant"}
            if isinstance(block, Content)
            else {"type": "reasoning", "summary": []}
        )
        return item | kind | {"content": [] if status == "in_progress" else [content_part(block)]}

    def event(self, kind: str, **fields: Any) -> bytes:
        return named_event({"type": f"response.{kind}", "sequence_number": next(self.numbers), **fields})

    def within(self, index: int, kind: str, **fields: Any) -> bytes:
        return self.event(kind, item_id=f"{self.reply.id}_{index}", output_index=index, content_index=0, **fields)

    def begin(self) -> bytes:
        response = self.head | {"status": "in_progress", "output": []}
        return self.event("created", response=response) + self.event("in_progress", response=response)

    def open(self, index: int, block: Part) -> bytes:
        item = self.item(index, block, "in_progress")
        added = self.event("output_item.added", output_index=index, item=item)
        if isinstance(block, Call):
            self.call_kind = item["type"]
            return added
        return added + self.within(index, "content_part.added", part=content_part(block))

    def grow(self, index: int, part: Part) -> bytes:
        kind = CALL_EVENTS.get(self.call_kind) if isinstance(part, Call) else content_part(part)["type"]
        return self.within(index, f"{kind}.delta", delta=part.text, logprobs=[]) if kind and part.text else b""

    def close(self, index: int, block: Part, last: Delta | None) -> bytes:
        item, done = self.item(index, block, self.status(last, block)), b""
        if not isinstance(block, Call):
            part = content_part(block)
            done = self.within(index, f"{part['type']}.done", text=block.text, logprobs=[])
            done += self.within(index, "content_part.done", part=part)
        elif kind := CALL_EVENTS.get(self.call_kind):
            value = {"input" if block.custom else "arguments": block.text}
            done = self.within(index, f"{kind}.done", name=item["name"], **value)
        return done + self.event("output_item.done", output_index=index, item=item)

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
