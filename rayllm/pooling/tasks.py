"""The three things that a model which pools can be asked for. Each makes prompts, and reads their vectors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from rayllm.engine.inputs.encoding import Encoder
from rayllm.engine.inputs.processor import USES
from rayllm.engine.pooling_config import DOCUMENT_PROMPTS
from rayllm.errors import EngineError, RequestError
from rayllm.pooling.params import PoolingParams
from rayllm.pooling.prompts import PoolingPrompt, PromptBuilder
from rayllm.validation import require


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": lambda logits: logits,
    "Sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "Softmax": softmax,
    "Tanh": np.tanh,
}


class Task(ABC):
    models: ClassVar[tuple[str, ...]]  # the values of `Checkpoint.task` that can do it, best first
    verb: ClassVar[str]
    field: ClassVar[str]  # what errors call the inputs

    def __init__(self, encoder: Encoder, params: PoolingParams, *inputs: Sequence[Any]) -> None:
        pooling, task = encoder.checkpoint.pooling, encoder.checkpoint.task
        if not pooling or task not in self.models:
            noun = pooling.noun if pooling else "a generative model"
            raise RequestError(f"This model is {noun}, and cannot {self.verb}. {USES[task]}", "model")
        if params.dimensions:
            require(not pooling.labels, "dimensions", "is only for embeddings")
            require(params.dimensions <= pooling.size, "dimensions", f"must be at most {pooling.size}")
        self.encoder = encoder
        self.config = pooling
        self.params = params
        self.inputs = inputs

    @property
    def num_prompts(self) -> int:
        return len(self.inputs[-1]) if self.config.labels else sum(map(len, self.inputs))

    @abstractmethod
    def prompts(self) -> Iterator[PoolingPrompt]:
        """They are made as they are taken, so that the device can begin on the first."""

    def results(self, pooled: Sequence[bytes]) -> np.ndarray:
        """Takes the engine's vector for each prompt. Gives float32 [inputs, size]."""
        vectors = np.frombuffer(b"".join(pooled), np.float32).reshape(-1, self.config.size)[:, : self.params.dimensions]
        if not np.isfinite(vectors).all():
            raise EngineError("The model's numbers have overflowed. Set its dtype to bfloat16 or float32.")
        if self.params.use_activation:
            vectors = unit_rows(vectors) if self.config.normalize else ACTIVATIONS[self.config.activation](vectors)
        return vectors[:, : self.params.dimensions or self.config.truncate_dim]


class Embed(Task):
    """Its one input is a list of texts, or of lists of token ids."""

    models: ClassVar[tuple[str, ...]] = ("embed",)
    verb = "give embeddings"
    field = "input"

    def prompts(self) -> Iterator[PoolingPrompt]:
        builder = PromptBuilder(self.encoder, self.params, self.field)
        return builder.singles(self.inputs[0], builder.instruction())


class Classify(Embed):
    models = ("classify", "score")
    verb = "classify"


class Score(Task):
    """Its inputs are queries and documents. A cross-encoder reads each pair; an embedder gives their cosine."""

    models = ("score", "embed")
    verb = "score a query against a document"
    field = "documents"

    def prompts(self) -> Iterator[PoolingPrompt]:
        queries, documents = self.inputs
        require(len(queries) in (1, len(documents)), "queries", "must be one, or as many as the documents")
        if self.config.labels:
            builder = PromptBuilder(self.encoder, self.params, self.field)
            yield from builder.pairs(queries, documents, builder.instruction())
            return
        builder = PromptBuilder(self.encoder, self.params, "queries", "query")
        yield from builder.singles(queries, builder.instruction("query"))
        builder = PromptBuilder(self.encoder, self.params, self.field, "document")
        yield from builder.singles([*map(builder.cut_document, documents)], self.config.prompt(*DOCUMENT_PROMPTS))

    def results(self, pooled: Sequence[bytes]) -> np.ndarray:
        vectors = super().results(pooled)
        if self.config.labels:
            return vectors
        queries, documents = np.split(unit_rows(vectors), [len(self.inputs[0])])
        return (queries * documents).sum(axis=1, keepdims=True)
