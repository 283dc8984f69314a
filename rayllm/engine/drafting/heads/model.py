"""The forward pass that EAGLE-3 and MTP share.

Position p takes a hidden state of position p and the token at p + 1, and predicts the token at p + 2.
The hidden state is the target's where there is one, and past that the head's own.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from rayllm.engine.layers.attention import CACHE_ONLY
from rayllm.engine.layers.decoder_layer import Layer, Mixer
from rayllm.engine.layers.vocabulary import Embedding, Head
from rayllm.engine.models.shard import Shard
from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.elementwise.norm import Norm, normalize


class HeadInputs(Protocol):
    def project(self, aux: Tensor) -> Tensor:
        """From the target's hidden states to one like the head's own."""

    def join(self, embeddings: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the first attention's input, and the residual stream. It may overwrite `hidden`."""


@dataclass(frozen=True)
class DraftHead:
    """One rank's share. Its embedding and its `lm_head` may be the target's."""

    shard: Shard
    embedding: Embedding
    inputs: HeadInputs
    attention: Mixer  # of the first layer
    layers: list[Layer]  # the first without its attention
    final_norm: Norm
    norm_output: bool  # whether the hidden state that it passes on is the one after that norm
    lm_head: Head
    vocab_size: int  # the target's
    token_ids: Tensor | None = None  # of a reduced vocabulary

    def forward(self, batch: Batch, caches: list[Any], hidden: Tensor, wanted: Tensor | None = None) -> Tensor:
        joined, residual = self.inputs.join(self.embedding.look_up(batch.token_ids), hidden)
        x = self.attention.out.partial(self.attention(joined, batch, caches[0]), None)
        for layer, cache in zip(self.layers, caches, strict=True):
            x, residual = layer(x, residual, batch, cache, wanted if layer is self.layers[-1] else None)
        return x.normalize(self.final_norm, residual) if self.norm_output else residual.add_(x.sum())

    def fill_cache(self, batch: Batch, cache: Any, hidden: Tensor) -> Tensor:
        """Stores the first layer's keys and values, and skips what only drafts need. Its result means nothing."""
        batch.shared[CACHE_ONLY] = True
        x, _ = self.inputs.join(self.embedding.look_up(batch.token_ids), hidden)
        return self.attention(x, batch, cache)

    def logits(self, hidden: Tensor) -> Tensor:
        """By the target's ids, so that a draft is drawn with the noise that the target will use."""
        logits = self.lm_head(hidden if self.norm_output else normalize(hidden, self.final_norm), None)
        if self.token_ids is None:
            return logits
        return logits.new_full((len(logits), self.vocab_size), -torch.inf).index_copy_(1, self.token_ids, logits)


def normalize_each(parts: tuple[Tensor, ...], norms: tuple[Norm, ...]) -> Tensor:
    """The parts, which are of one size, each through its own norm and side by side."""
    joined = parts[0].new_empty(len(parts[0]), len(parts) * parts[0].shape[1])
    for part, norm, out in zip(parts, norms, joined.chunk(len(parts), 1), strict=True):
        normalize(part, norm, out=out)
    return joined
