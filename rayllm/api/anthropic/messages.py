"""`/v1/messages`."""

import asyncio

from fastapi import APIRouter, Response

from rayllm.api.anthropic.body import CountBody, MessagesBody
from rayllm.api.blocks import stream_blocks
from rayllm.api.chat_reply import ChatReply
from rayllm.api.errors import anthropic_error, describe, known_as
from rayllm.api.model import Models, Target
from rayllm.api.wire import EventStream, JsonResponse, JsonRoute, named_event
from rayllm.chat.images import download
from rayllm.chat.parts import Call, Content, Json, Part, Reasoning, as_object
from rayllm.engine.inputs.grammar import prepare_in_thread
from rayllm.engine.request import Delta

STOP_REASONS: dict[str | None, str] = {"length": "max_tokens", "tool_calls": "tool_use"}
SIGNATURE = "unsigned"  # clients replay a thought only if it has one

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountBody, models: Models) -> Response:
    input_processor = models.find(body.model).input_processor
    await download(body.images(), input_processor)
    prompt = await asyncio.to_thread(lambda: body.conversation().encode(input_processor))
    return JsonResponse({"input_tokens": len(prompt.token_ids)})


@router.post("/v1/messages")
async def create_message(body: MessagesBody, models: Models) -> Response:
    target = await models.find(body.model, body.priority).open()
    await download(body.images(), target.input_processor)
    reply = await prepare_in_thread(prepare, body, target, constrained=body.may_constrain)
    shapes = MessageEvents(reply)
    if body.stream:
        return EventStream(stream_blocks(reply, shapes), lambda error: named_event(anthropic_error(describe(error))))
    (delta,) = await reply.whole()
    return JsonResponse(shapes.message([*map(shape_block, reply.read(delta))]) | shapes.ending(delta))


def prepare(body: MessagesBody, target: Target) -> ChatReply:
    field = "output_format" if body.output_format else "output_config.format"
    constraint = (body.output_format or body.output_config.format).constraint(field)
    names = {"stop": "stop_sequences", "thinking_token_budget": "thinking.budget_tokens"}
    with known_as(**names, guided_json=field if constraint else None):
        params = body.sampling_params(
            target.input_processor,
            stop=body.stop_sequences,
            guided_decoding=constraint,
            thinking_token_budget=body.thinking.budget_tokens,
        )
        return ChatReply(target, "msg_", body.conversation(), params, body.stream)


class MessageEvents:
    """The message, and the events that build it up."""

    def __init__(self, reply: ChatReply) -> None:
        self.reply = reply

    def message(self, content: list[Json]) -> Json:
        head = {"id": self.reply.id, "type": "message", "role": "assistant", "model": self.reply.target.name}
        head["weight_version"] = self.reply.weight_version
        return head | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": self.usage()}

    def usage(self) -> Json:
        reply = self.reply
        uncached = reply.prompt_tokens - reply.cached_tokens
        return {
            "input_tokens": uncached,
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
        }

    def ending(self, last: Delta) -> Json:
        if isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        return {"stop_reason": STOP_REASONS.get(self.reply.finish_reason(last), "end_turn"), "stop_sequence": None}

    def begin(self) -> bytes:
        return named_event({"type": "message_start", "message": self.message([])})

    def open(self, index: int, block: Part) -> bytes:
        return named_event({"type": "content_block_start", "index": index, "content_block": shape_block(block, "")})

    def grow(self, index: int, part: Part) -> bytes:
        kind = "text" if isinstance(part, Content) else "thinking"
        delta = (
            {"type": "input_json_delta", "partial_json": part.text}
            if isinstance(part, Call)
            else {"type": f"{kind}_delta", kind: part.text}
        )
        return named_event({"type": "content_block_delta", "index": index, "delta": delta})

    def close(self, index: int, block: Part, last: Delta | None) -> bytes:
        signing = {
            "type": "content_block_delta",
            "index": index,
            "delta": {"type": "signature_delta", "signature": SIGNATURE},
        }
        return named_event(signing) * isinstance(block, Reasoning) + named_event(
            {"type": "content_block_stop", "index": index}
        )

    def end(self, blocks: list[Part], last: Delta) -> bytes:
        ending = named_event({"type": "message_delta", "delta": self.ending(last), "usage": self.usage()})
        return ending + named_event({"type": "message_stop"})


def shape_block(block: Part, signature: str = SIGNATURE) -> Json:
    if isinstance(block, Content):
        return {"type": "text", "text": block.text}
    if isinstance(block, Call):
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": as_object(block.text)}
    return {"type": "thinking", "thinking": block.text, "signature": signature}
