"""The one model: every family is this, with other parts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rayllm.engine.layers.aux_hidden_states import AuxHiddenStates
from rayllm.engine.layers.decoder_layer import Layer
from rayllm.engine.layers.images import IMAGES
from rayllm.engine.layers.per_layer import PerLayerEmbedding
from rayllm.engine.layers.pooler import Pooler
from rayllm.engine.layers.ranks import Partial
from rayllm.engine.layers.vocabulary import Embedding, Head
from rayllm.engine.models.lora.targets import LoRATargets
from rayllm.engine.models.shard import Shard
from rayllm.engine.models.vision_tower import VisionTower
from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.elementwise.norm import Norm


@dataclass(frozen=True)
class Decoder:
    """One rank's share of a model. Only the first stage has an embedding, and only the last a head."""

    shard: Shard
    embedding: Embedding | None
    per_layer_embedding: PerLayerEmbedding | None
    layers: list[Layer]
    final_norm: Norm | None
    head: Head | None
    lora_targets: LoRATargets
    pooler: Pooler | None = None  # in place of the head
    vision_tower: VisionTower | None = None
    draft_embedding: Embedding | None = None  # the embedding, in the last stage, for a draft head

    @property
    def hidden_size(self) -> int:
        return self.shard.model.hidden_size

    def forward(
        self,
        batch: Batch,
        caches: list[Any],
        wanted: Tensor | None = None,
        hidden: Tensor | None = None,
        aux: AuxHiddenStates | None = None,
    ) -> Tensor:
        """Gives the hidden states [tokens, hidden_size], or only the rows `wanted`.

        Each layer has a cache of its mixer's kind. A later stage takes, as `hidden`, what the stage before
        it gave. The next stage needs every row, so only the last heeds `wanted`.
        """
        if aux and wanted is not None and self.shard.ranks.is_last_stage and aux.reads_output(self.shard.model.layers):
            return self.forward(batch, caches, None, hidden, aux).index_select(0, wanted)
        if images := batch.shared.get(IMAGES):
            images.begin(batch)
        hidden = self.embedding(batch) if self.embedding else hidden
        assert hidden is not None, "a later stage needs the hidden states of the one before"
        if images and self.embedding:
            images.embed(hidden)
        if self.per_layer_embedding:
            self.per_layer_embedding(batch)
        x, residual = Partial(hidden), torch.zeros_like(hidden)
        for index, layer, cache in zip(self.shard.layers, self.layers, caches, strict=True):
            if aux and index in aux.layers:
                x = Partial(x.sum())
                aux.keep_input(index, x.term, residual)
            is_final = layer is self.layers[-1] and self.shard.ranks.is_last_stage
            x, residual = layer(x, residual, batch, cache, wanted if is_final else None)
            if images and not is_final:
                x = Partial(x.sum())
                images.add_after(index, x.term)
        if aux and self.shard.layers.stop in aux.layers:
            x = Partial(x.sum())
            aux.keep_input(self.shard.layers.stop, x.term, residual)
        hidden = x.normalize(self.final_norm, residual) if self.final_norm else residual.add_(x.sum())
        if aux and self.shard.ranks.is_last_stage:
            aux.keep_output(hidden)
        return hidden

    def logits(self, hidden: Tensor, adapters: Tensor | None = None) -> Tensor:
        """Gives [rows, vocab_size], whose rows may be further apart than they are long."""
        assert self.head, "only the last stage has logits"
        return self.head(hidden, adapters)
