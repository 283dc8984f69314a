"""From tokens to hidden states, and back. The ranks split both by vocabulary."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.engine.layers.linear import Linear, Projection
from rayllm.engine.layers.ranks import Group
from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.elementwise.norm import Norm, normalize
from rayllm.engine.ops.gemm.lora import LoRAWeights, expand

TOKEN_TYPES = "token types"  # in `Batch.shared`, unless all are 0


@dataclass(frozen=True)
class Embedding:
    table: Tensor  # [this rank's tokens, size]
    lora: LoRAWeights | None
    group: Group
    scale: float
    projection: Projection | None  # where the table is narrower than the layers
    positions: Tensor | None  # [positions, hidden], where they are learned
    norm: Norm | None
    token_types: Tensor | None = None  # [types, hidden]
    padding_id: int | None = None  # see `Quirks.skips_padding`

    def __call__(self, batch: Batch) -> Tensor:
        x = self.look_up(batch.token_ids)
        if self.lora and batch.adapters is not None:
            expand(x, self.lora.down[batch.adapters, batch.token_ids], self.lora, batch.adapters)
        if self.scale != 1:
            x.mul_(self.scale)
        if self.projection:
            x = self.projection(x, batch.adapters)
        if self.token_types is not None:
            types = batch.shared.get(TOKEN_TYPES) if len(self.token_types) > 1 else None
            x.add_(self.token_types[0] if types is None else self.token_types.index_select(0, types))
        if self.positions is not None:
            x.add_(self.positions.index_select(0, self.position_ids(batch)))
        return normalize(x, self.norm) if self.norm else x

    def position_ids(self, batch: Batch) -> Tensor:
        if self.padding_id is None:
            return batch.positions
        counts = batch.token_ids != self.padding_id
        total = counts.cumsum(0)
        first = (torch.arange(len(total), device=total.device) - batch.positions).clamp_(min=0)  # of its sequence
        return self.padding_id + counts * (total - (total - counts.long())[first])

    def look_up(self, token_ids: Tensor) -> Tensor:
        if self.group.size == 1:
            return self.table.index_select(0, token_ids)
        rows = token_ids - self.group.rank * len(self.table)
        nearest = rows.clamp(0, len(self.table) - 1)
        x = self.table.index_select(0, nearest).masked_fill_((rows != nearest)[:, None], 0)
        return self.group.all_reduce(x)


@dataclass(frozen=True)
class Head:
    projection: Projection | None
    tokens: Linear  # this rank's, padded
    group: Group
    vocab_size: int
    scale: float
    soft_cap: float

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        logits = self.tokens(self.projection(x, adapters) if self.projection else x, adapters)
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.soft_cap:
            logits.div_(self.soft_cap).tanh_().mul_(self.soft_cap)
        return self.group.all_gather(logits)[:, : self.vocab_size]
