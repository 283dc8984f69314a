"""What chat and completions have in common: some fields, the envelope, usage and events."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from fastapi import Response

from rayllm.api.body import ChoicesBody, Fields, Format, Json
from rayllm.api.errors import describe, openai_error
from rayllm.api.openai.logprobs import LogprobFormatter
from rayllm.api.reply import Reply
from rayllm.api.wire import EventStream, JsonResponse, encoded, event
from rayllm.engine.request import Delta

ShapeChoice = Callable[[Delta], Json]

DONE = b"data: [DONE]\n\n"


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIBody(ChoicesBody):
    stream_options: StreamOptions = StreamOptions()
    response_format: Format = Format()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


def envelope(kind: str, reply: Reply) -> Json:
    return {"id": reply.id, "object": kind, "created": int(time.time()), "model": reply.target.name}


def choice(delta: Delta, body: OpenAIBody, formatter: LogprobFormatter) -> Json:
    shaped: Json = {
        "index": delta.index,
        "logprobs": None,
        "finish_reason": delta.finish_reason,
        "stop_reason": delta.stop_reason,
    }
    if body.return_token_ids or not formatter.tokenizer:
        shaped["token_ids"] = delta.token_ids
    if body.prompt_logprobs is not None and delta.prompt_logprobs is not None:
        shaped["prompt_logprobs"] = formatter.for_prompt(delta.prompt_logprobs)
    return shaped


def usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
    }


async def whole_response(reply: Reply, head: Json, shape: ShapeChoice) -> Response:
    reply.reports_abort = True
    deltas = await reply.whole()
    # Many logprobs take long to spell, and many choices to search for calls.
    choices = await asyncio.to_thread(list, (encoded(shape(delta)) for delta in deltas))
    return JsonResponse(head | {"choices": choices, "usage": usage(reply), "weight_version": reply.weight_version})


def streamed_response(reply: Reply, head: Json, shape: ShapeChoice, options: StreamOptions) -> Response:
    reply.reports_abort = True

    async def events() -> AsyncGenerator[bytes, None]:
        async with aclosing(reply.deltas()) as batches:
            async for batch in batches:
                head["weight_version"] = reply.weight_version
                counts = {"usage": usage(reply)} if options.continuous_usage_stats else {}
                chunks = (event({**head, "choices": [shape(delta)], **counts}) for delta in batch)
                yield await asyncio.to_thread(b"".join, chunks) if reply.is_slow_to_shape else b"".join(chunks)
                head.pop("prompt_token_ids", None)  # only the first chunks have them
        totals = event(head | {"choices": [], "usage": usage(reply)}) if options.include_usage else b""
        yield totals + DONE

    return EventStream(events(), on_error=lambda error: event(openai_error(describe(error))) + DONE)
