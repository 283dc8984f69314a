"""Builds one rank's share of an encoder's attention layer."""

import math

import torch
from torch import Tensor

from rayllm.engine.layers.encoder_attention import EncoderAttention
from rayllm.engine.models.builders.attention import AttentionBuilder
from rayllm.engine.models.builders.weight_loader import WeightLoader
from rayllm.engine.ops.attention.packed_attention import PackedParams

BUCKETS, MAX_DISTANCE = 32, 128  # of T5's relative bias, as MPNet has it


def build_encoder_attention(builder: AttentionBuilder, bias: Tensor | None) -> EncoderAttention:
    loader, spec, model = builder.loader, builder.spec, builder.loader.shard.model
    name = builder.prefix + model.names.attention_out
    heads, kv_heads = (len(loader.shard.share(count)) for count in (spec.heads, spec.kv_heads))
    return EncoderAttention(
        projection=loader.fuse([piece for part in builder.qkv() for piece in part]),
        heads=(heads, kv_heads, kv_heads),
        out=loader.row_parallel(loader.stored(name, model.hidden_size, spec.heads * spec.value_size, spec.out_bias)),
        head_norm=builder.head_norm(),
        rotary=builder.tables.rotary(spec.rope),
        params=PackedParams(spec.scale, spec.window, bias),
    )


def load_relative_bias(loader: WeightLoader) -> Tensor | None:
    """[this rank's heads, offsets]. Each direction has half of the buckets: some exact, the others logarithmic."""
    model = loader.shard.model
    if not model.names.relative_bias:
        return None
    offsets, exact = torch.arange(1 - model.learned_positions, model.learned_positions), BUCKETS // 4
    far = exact + ((offsets.abs().clamp(min=1) / exact).log() / math.log(MAX_DISTANCE / exact) * exact).long()
    buckets = torch.where(offsets.abs() < exact, offsets.abs(), far.clamp(max=2 * exact - 1))
    table = loader.inventory.take(f"{model.names.relative_bias}.weight", BUCKETS, model.heads)
    own = loader.shard.share(model.heads)
    return loader.copier.place([table.cpu()[buckets + 2 * exact * (offsets > 0)].T[own.start : own.stop]])
