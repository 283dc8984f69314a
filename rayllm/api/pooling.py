"""`/v1/embeddings`, `/classify`, `/score` and `/rerank`, in the shapes of OpenAI, vLLM and Cohere."""

import asyncio
import time
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Response
from pydantic import AliasChoices, BeforeValidator, Field, SkipValidation

from rayllm.api.body import Fields, Json, Many, as_list
from rayllm.api.errors import known_as
from rayllm.api.model import Catalog, Models, Target
from rayllm.api.reply import MAX_PROMPT_TOKENS, Reply
from rayllm.api.wire import JsonResponse, JsonRoute, encoded
from rayllm.engine.params import SamplingParams, Segments
from rayllm.pooling.params import PoolingParams
from rayllm.pooling.prompts import PoolingPrompt, layout_of
from rayllm.pooling.tasks import Classify, Embed, Score, Task
from rayllm.validation import require

MAX_INPUTS = 2048  # as OpenAI
FOREIGN_IDS = (
    "holds token ids that this model's special tokens do not enclose, so they may be another tokenizer's. "
    "Send text: give LangChain's OpenAIEmbeddings check_embedding_ctx_length=False. "
    "If the ids are this model's, set add_special_tokens to false"
)

router = APIRouter(route_class=JsonRoute)


def as_inputs(value: Any) -> list[Any]:
    """One input or several, as a list of inputs. The ids are checked later, off the event loop."""
    inputs = value if isinstance(value, list) and not (value and isinstance(value[0], int)) else [value]
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise ValueError(f"must hold from 1 to {MAX_INPUTS} inputs")
    if not all(isinstance(one, str | list) for one in inputs):
        raise ValueError("must be text, a list of token ids, or a list of either")
    return inputs


def as_texts(value: Any) -> Any:
    """Cohere's first dialect and Jina's may wrap a document as `{"text": ...}`."""
    listed = as_list(value)
    if not isinstance(listed, list):
        return listed
    return [one["text"] if isinstance(one, dict) and "text" in one else one for one in listed]


Texts = Annotated[Many[str], Field(min_length=1, max_length=MAX_INPUTS), BeforeValidator(as_texts, str | list[str])]


class PoolingBody(Fields):
    """A field with the name of a pooling parameter is passed on as that."""

    model: str | None = None
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    cache_salt: str | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    add_special_tokens: bool | None = None
    prompt_name: str | None = None
    instruction: str | None = None

    def params(self) -> PoolingParams:
        fields = type(self).model_fields.keys() & PoolingParams.__struct_fields__
        return PoolingParams(**self.model_dump(include=fields, exclude_none=True))


class InputBody(PoolingBody):
    input: Annotated[
        SkipValidation[list[str | list[int]]], BeforeValidator(as_inputs, str | list[int] | list[str | list[int]])
    ]


class EmbeddingBody(InputBody):
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "little"
    dimensions: int | None = None


class ScoreBody(PoolingBody):
    queries: Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Texts = Field(validation_alias=AliasChoices("documents", "items", "text_2", "data_2"))
    max_tokens_per_doc: int | None = None


class RerankBody(PoolingBody):
    query: str
    documents: Texts
    rank_fields: Many[str] | None = None
    top_n: int = Field(0, ge=0)
    return_documents: bool = True
    truncate_prompt_tokens: int | None = -1  # Cohere's clients count on it
    max_tokens_per_doc: int | None = None


class EmbedForOpenAI(Embed):
    """OpenAI's clients may send the ids of OpenAI's tokenizer. Only special tokens set the model's own apart."""

    def prompts(self) -> Iterator[PoolingPrompt]:
        tokenizer = self.encoder.tokenizer
        if tokenizer and self.params.add_special_tokens:
            first, last = layout_of(tokenizer, 1).gaps
            for ids in (one for one in self.inputs[0] if one and isinstance(one, list)):
                # A first token alone proves nothing: Llama 2's is a quotation mark to OpenAI.
                require(last and ids[: len(first)] == first and ids[-len(last) :] == last, "input", FOREIGN_IDS)
        return super().prompts()


class PoolingReply(Reply):
    """Making one takes time, so it is done in a thread."""

    def __init__(self, target: Target, id_prefix: str, task: Task, cache_salt: str | None) -> None:
        self.task = task
        prompts, tokens = [], 0
        for prompt in task.prompts():
            prompts.append(prompt)
            tokens += len(prompt.token_ids)
            require(tokens <= MAX_PROMPT_TOKENS, task.field, f"must have at most {MAX_PROMPT_TOKENS} tokens in all")
        params = SamplingParams(max_tokens=0, pooling=Segments(), cache_salt=cache_salt)
        with known_as(prompt=task.field):
            super().__init__(target, id_prefix, [prompt.token_ids for prompt in prompts], params, stream=False)
        for request, prompt in zip(self.requests, prompts, strict=True):
            request.params.pooling = prompt.segments

    async def respond(self, key: str, shape: Callable[[np.ndarray], Iterable[Json]]) -> Response:
        pooled = [delta.pooled or b"" for delta in await self.whole()]
        usage = {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens}
        head = {"id": self.id, "object": "list", "created": int(time.time()), "model": self.target.name}
        head["weight_version"] = self.weight_version

        def render() -> Response:
            return JsonResponse(head | {key: [*map(encoded, shape(self.task.results(pooled)))], "usage": usage})

        return await asyncio.to_thread(render)


async def prepare(models: Catalog, body: PoolingBody, id_prefix: str, kind: type[Task], *inputs: Any) -> PoolingReply:
    target = await models.find(body.model, body.priority, kind.models).open()
    task = kind(target.input_processor, body.params(), *inputs)
    return await asyncio.to_thread(PoolingReply, target, id_prefix, task, body.cache_salt)


@router.post("/v1/embeddings")
async def create_embeddings(body: EmbeddingBody, models: Models) -> Response:
    dtype = np.dtype(body.embed_dtype).newbyteorder(">" if body.endianness == "big" else "<")

    def shape(vectors: np.ndarray) -> Iterable[Json]:
        for index, vector in enumerate(vectors):
            as_floats = body.encoding_format == "float"
            embedding = vector.tolist() if as_floats else b64encode(vector.astype(dtype).tobytes()).decode()
            yield {"object": "embedding", "index": index, "embedding": embedding}

    return await (await prepare(models, body, "embd-", EmbedForOpenAI, body.input)).respond("data", shape)


@router.post("/classify")
async def classify(body: InputBody, models: Models) -> Response:
    reply = await prepare(models, body, "classify-", Classify, body.input)
    labels = reply.task.config.labels

    def shape(rows: np.ndarray) -> Iterable[Json]:
        for index, probs in enumerate(rows):
            yield {"index": index, "label": labels[probs.argmax()], "probs": probs.tolist(), "num_classes": len(labels)}

    return await reply.respond("data", shape)


@router.post("/score")
@router.post("/v1/score")
async def score(body: ScoreBody, models: Models) -> Response:
    def shape(scores: np.ndarray) -> Iterable[Json]:
        return ({"object": "score", "index": index, "score": one} for index, one in enumerate(scores[:, 0].tolist()))

    return await (await prepare(models, body, "score-", Score, body.queries, body.documents)).respond("data", shape)


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(body: RerankBody, models: Models) -> Response:
    def shape(scores: np.ndarray) -> Iterable[Json]:
        for index in np.argsort(-scores[:, 0], kind="stable")[: body.top_n or None].tolist():
            document = {"document": {"text": body.documents[index]}} if body.return_documents else {}
            yield {"index": index, "relevance_score": float(scores[index, 0])} | document

    only_text = body.rank_fields in (None, [], ["text"])
    require(only_text, "rank_fields", "can name only `text`. Join each document's fields into one text")
    reply = await prepare(models, body, "rerank-", Score, [body.query], body.documents)
    return await reply.respond("results", shape)
