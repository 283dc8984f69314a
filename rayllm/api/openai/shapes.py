"""What replies of chat and completions have in common: the envelope, usage, events and errors."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from fastapi import Response

from rayllm.api.errors import Fault, describe
from rayllm.api.openai.body import StreamOptions
from rayllm.api.reply import Reply
from rayllm.api.wire import EventStream, JsonResponse, event
from rayllm.engine.request import Delta

Json = dict[str, Any]
ShapeChoice = Callable[[Delta], Json]

DONE = b"data: [DONE]\n\n"
ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def envelope(kind: str, reply: Reply) -> Json:
    return {"id": reply.id, "object": kind, "created": int(time.time()), "model": reply.model.name}


def choice(delta: Delta, /, **content: Any) -> Json:
    ending = {"finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}
    return {"index": delta.index, **content, "logprobs": None, **ending}


def usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
    }


async def whole_response(reply: Reply, head: Json, shape: ShapeChoice) -> Response:
    choices = [shape(delta) for delta in await reply.whole()]
    return JsonResponse(head | {"choices": choices, "usage": usage(reply)})


def streamed_response(reply: Reply, head: Json, shape: ShapeChoice, options: StreamOptions) -> Response:
    async def events() -> AsyncGenerator[bytes, None]:
        async with aclosing(reply.deltas()) as batches:
            async for batch in batches:
                counts = {"usage": usage(reply)} if options.continuous_usage_stats else {}
                yield b"".join([event({**head, "choices": [shape(delta)], **counts}) for delta in batch])
        yield event(head | {"choices": [], "usage": usage(reply)}) + DONE if options.include_usage else DONE

    return EventStream(events(), on_error=lambda error: event(error_body(describe(error))) + DONE)


def error_body(fault: Fault) -> Json:
    kind = ERROR_TYPES.get(fault.status, "invalid_request_error")
    return {"error": {"message": fault.message, "type": kind, "param": fault.param, "code": fault.code}}


def error_response(fault: Fault) -> Response:
    return JsonResponse(error_body(fault), fault.status, fault.headers)
