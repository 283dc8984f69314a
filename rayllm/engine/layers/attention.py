"""Self-attention over this rank's heads."""

from dataclasses import dataclass

from torch import Tensor

from rayllm.engine.layers.linear import Linear
from rayllm.engine.ops.attention.paged_attention import AttentionParams, paged_attention
from rayllm.engine.ops.attention.rope import Rotary, rope_and_cache
from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.elementwise.norm import Norm, normalize_heads


@dataclass(frozen=True)
class Attention:
    """Leaves `out` to the layer, which first drops the rows that nobody wants."""

    qkv: Linear
    out: Linear
    head_size: int
    scoring: AttentionParams
    rotary: Rotary | None
    head_norm: Norm | None  # a row for each query head, then for each key head
    clip: float | None

    def __call__(self, x: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        qkv = self.qkv(x, batch.adapters).view(x.shape[0], -1, self.head_size)  # [tokens, heads + 2 * kv_heads, size]
        if self.clip:
            qkv.clamp_(-self.clip, self.clip)
        if self.head_norm:
            normalize_heads(qkv[:, : len(self.head_norm.weight)], self.head_norm)
        queries = rope_and_cache(qkv, self.rotary, batch, cache, self.scoring.cache_scales)
        return paged_attention(queries, cache, batch, self.scoring, self.out.fp8_scale)
