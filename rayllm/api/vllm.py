"""The routes that vLLM added: tokenizing, and plain generation."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Response
from pydantic import Field

from rayllm.api.body import ChoicesBody, Fields, Many
from rayllm.api.errors import describe, openai_error
from rayllm.api.model import Models
from rayllm.api.openai.chat import ChatFields
from rayllm.api.reply import Reply
from rayllm.api.wire import EventStream, JsonResponse, JsonRoute, json_line
from rayllm.chat.images import download
from rayllm.chat.messages import Message
from rayllm.engine.inputs.grammar import prepare_in_thread
from rayllm.engine.inputs.processor import InputProcessor
from rayllm.validation import check_token_ids, require

MAX_ECHOED_CHARACTERS = 1 << 24
# Each line of a stream repeats all the text, so lines are left out as needed to keep the total within this.
STREAM_BYTES, STREAM_BYTES_PER_TOKEN = 16 << 20, 256

router = APIRouter(route_class=JsonRoute)


class TokenizeBody(ChatFields):
    model: str | None = None
    prompt: str | None = None
    messages: Many[Message] = Field(default_factory=list)
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: Many[int]


class GenerateBody(ChoicesBody):
    prompt: str = Field(min_length=1)
    max_tokens: int | None = 16


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, models: Models) -> Response:
    input_processor = models.find(body.model).input_processor
    await download(body.images(), input_processor)
    return await asyncio.to_thread(tokenized, body, input_processor)


def tokenized(body: TokenizeBody, input_processor: InputProcessor) -> Response:
    require((body.prompt is None) == bool(body.messages), "prompt", "or messages is needed, and not both")
    tokens = (
        body.conversation().encode(input_processor).token_ids
        if body.prompt is None
        else input_processor.encode(body.prompt, body.add_special_tokens)
    )
    names = (
        [*map(input_processor.need_tokenizer("prompt").backend.id_to_token, tokens)] if body.return_token_strs else None
    )
    return JsonResponse(
        {
            "count": len(tokens),
            "max_model_len": input_processor.checkpoint.max_model_len,
            "tokens": tokens,
            "token_strs": names,
        }
    )


@router.post("/detokenize")
def detokenize(body: DetokenizeBody, models: Models) -> Response:
    input_processor = models.find(body.model).input_processor
    limit = input_processor.max_text_tokens
    require(len(body.tokens) <= limit, "tokens", f"must be at most {limit}")
    tokens = check_token_ids(body.tokens, "tokens", input_processor.checkpoint.vocab_size)
    # Unlike `decode`, this lets other threads run meanwhile.
    (text,) = input_processor.need_tokenizer("tokens").backend.decode_batch([tokens], skip_special_tokens=False)
    return JsonResponse({"prompt": text})


@router.get("/tokenizer_info")
def tokenizer_info(models: Models, model: str | None = None) -> Response:
    input_processor = models.find(model).input_processor
    templater = input_processor.need_tokenizer("model").templater
    tokens = {name: getattr(templater, name) for name in ("eos_token", "bos_token", "pad_token")}
    return JsonResponse(
        tokens | {"chat_template": input_processor.chat_template(), "tokenizer_class": type(templater).__name__}
    )


@router.post("/generate")
async def generate(body: GenerateBody, models: Models) -> Response:
    """Each text begins with the prompt. A stream is lines of JSON, each with all the text so far."""
    target = await models.find(body.model, body.priority).open()

    def prepare() -> Reply:
        fits = len(body.prompt) * (body.n or 1) <= MAX_ECHOED_CHARACTERS
        require(fits, "n", f"times the characters of the prompt must be at most {MAX_ECHOED_CHARACTERS}")
        return Reply(
            target,
            "gen-",
            [target.input_processor.encode(body.prompt)],
            body.sampling_params(target.input_processor),
            body.stream,
        )

    async def lines() -> AsyncGenerator[bytes, None]:
        texts, unfinished = [""] * reply.choices, reply.choices
        sent, line = 0, b""
        async with aclosing(reply.deltas()) as batches:
            async for batch in batches:
                for delta in batch:
                    texts[delta.index] += delta.text
                    unfinished -= delta.finish_reason is not None
                allowance = STREAM_BYTES + STREAM_BYTES_PER_TOKEN * reply.completion_tokens
                if sent + len(line) <= allowance or not unfinished:
                    line = json_line({"text": [body.prompt + text for text in texts]})
                    sent += len(line)
                    yield line

    reply = await prepare_in_thread(prepare, constrained=body.may_constrain)
    if body.stream:
        return EventStream(lines(), lambda error: json_line(openai_error(describe(error))), b"application/x-ndjson")
    return JsonResponse({"text": [body.prompt + delta.text for delta in await reply.whole()]})
