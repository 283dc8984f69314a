"""Per-layer embeddings: each layer gets an input of its own from the token, and gates it into the stream."""

from dataclasses import dataclass

from torch import Tensor

from rayllm.engine.layers.images import IMAGES
from rayllm.engine.layers.linear import Projection
from rayllm.engine.layers.vocabulary import Embedding
from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.elementwise.activation import Activation, act_and_mul
from rayllm.engine.ops.elementwise.norm import Norm, normalize

INPUTS = "per-layer inputs"  # in `Batch.shared`: [tokens, this stage's layers, size]


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Of this stage's layers."""

    tokens: Embedding  # the model's own
    projection: Projection
    norm: Norm
    table: Embedding

    def __call__(self, batch: Batch) -> None:
        x, size = self.tokens(batch), len(self.norm.weight)
        if images := batch.shared.get(IMAGES):
            images.embed(x)
        projected = self.projection(x, batch.adapters).mul_(x.shape[1] ** -0.5)
        inputs = normalize(projected.view(-1, size), self.norm).view_as(projected).add_(self.table(batch))
        batch.shared[INPUTS] = inputs.mul_(0.5**0.5).view(len(x), -1, size)


@dataclass(frozen=True)
class PerLayerGate:
    index: int  # among this stage's layers
    gate: Projection
    activation: Activation
    projection: Projection
    norm: Norm

    def __call__(self, stream: Tensor, batch: Batch, wanted: Tensor | None, adapters: Tensor | None) -> Tensor:
        inputs = batch.shared[INPUTS][:, self.index]
        x = act_and_mul(self.gate(stream, adapters), inputs if wanted is None else inputs[wanted], self.activation)
        return normalize(self.projection(x, adapters), self.norm)
