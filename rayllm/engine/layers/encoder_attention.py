"""Self-attention in which every token sees its whole sequence."""

from dataclasses import dataclass

from torch import Tensor

from rayllm.engine.layers.linear import Linear, Projection
from rayllm.engine.ops.attention.packed_attention import PackedParams, packed_attention
from rayllm.engine.ops.attention.rope import Rotary, rotate
from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.elementwise.norm import Norm, normalize_reference

PACKING = "packing"  # in `Batch.shared`


@dataclass(frozen=True)
class EncoderAttention:
    projection: Projection
    heads: tuple[int, int, int]  # this rank's, of queries, keys and values
    out: Linear
    head_norm: Norm | None  # a row of weights for each query head, then each key head
    rotary: Rotary | None
    params: PackedParams

    def __call__(self, x: Tensor, batch: Batch, cache: None) -> Tensor:
        heads = self.projection(x, batch.adapters).unflatten(1, (sum(self.heads), -1))
        queries_and_keys = heads[:, : -self.heads[2]]
        if self.head_norm:
            queries_and_keys.copy_(normalize_reference(queries_and_keys, self.head_norm))
        if self.rotary:
            rotate(queries_and_keys, self.rotary, batch.rope_positions)
        q, k, v = heads.split_with_sizes(self.heads, 1)
        return packed_attention(q, k, v, batch.shared[PACKING], self.params)
