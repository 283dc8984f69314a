"""Builds one rank's share of a latent attention layer, and its indexer."""

import torch

from rayllm.engine.layers.latent_attention import Indexer, LatentAttention, UpProjection
from rayllm.engine.models.architecture import NormStyle, layer_norm
from rayllm.engine.models.builders.kv_scales import KVScales, norm_bound, projection_bounds
from rayllm.engine.models.builders.weight_loader import WeightLoader
from rayllm.engine.models.positions import PositionTables
from rayllm.engine.models.shard import rows_of
from rayllm.engine.models.specs import LatentAttentionSpec
from rayllm.engine.ops.attention.paged_attention import AttentionParams
from rayllm.engine.ops.attention.rope import HeadTransform
from rayllm.engine.ops.elementwise.norm import Norm
from rayllm.engine.ops.gemm.dequantize import dequantize

INNER_NORM = NormStyle(1e-6)  # whatever the config's `rms_norm_eps`, as in transformers


def build_latent_attention(
    loader: WeightLoader,
    tables: PositionTables,
    kv_scales: KVScales,
    spec: LatentAttentionSpec,
    prefix: str,
    index: int,
    input_norm: Norm,
) -> LatentAttention:
    module, hidden = f"{prefix}self_attn", loader.shard.model.hidden_size
    query_size, key_size = spec.nope_size + spec.rope_size, spec.rope_size + spec.latent_size
    own = rows_of(loader.shard.share(spec.heads), query_size)
    query_up = None
    if spec.query_rank:
        queries = [loader.stored(f"{module}.q_a_proj", spec.query_rank, hidden, spec.bias)]
        up = loader.stored(f"{module}.q_b_proj", spec.heads * query_size, spec.query_rank).select_all(own)
        query_up = loader.norm(f"{module}.q_a_layernorm", spec.query_rank, INNER_NORM), loader.fuse(up)
    else:
        queries = loader.stored(f"{module}.q_proj", spec.heads * query_size, hidden).select_all(own)
    compressed = loader.stored(f"{module}.kv_a_proj_with_mqa", key_size, hidden, spec.bias)
    pieces = [*queries, *compressed.select_all([range(spec.latent_size, key_size), range(spec.latent_size)])]
    sizes, indexer = (len(queries[0].share.outputs), key_size, 0, 0), None
    if (style := spec.indexer) and style.source is None:
        pieces.append(loader.stored(f"{module}.indexer.wk", style.head_size, hidden))
        pieces.append(loader.stored(f"{module}.indexer.weights_proj", style.heads, hidden))
        sizes = *sizes[:2], style.head_size, style.heads
        key_norm = loader.norm(f"{module}.indexer.k_norm", style.head_size, layer_norm(INNER_NORM.eps))
        scale = kv_scales.fitting(loader, lambda: norm_bound(key_norm) * style.rope.gain)
        indexer = Indexer(
            loader.replicated(f"{module}.indexer.wq_b", style.heads * style.head_size, spec.query_rank),
            key_norm,
            HeadTransform(rotary=tables.rotary(style.rope), cache_scales=(scale, scale)),
        )
    projection = loader.fuse(pieces)
    latent_norm = loader.norm(f"{module}.kv_a_layernorm", spec.latent_size, INNER_NORM)

    def bounds() -> tuple[torch.Tensor, torch.Tensor]:
        loader.copier.wait(leaving=0)
        rope = projection_bounds(projection, input_norm)[sizes[0] : sizes[0] + spec.rope_size]
        return rope * spec.rope.gain, norm_bound(latent_norm)

    scale = max(kv_scales.of(module, index, bounds))  # the values are a part of the keys
    return LatentAttention(
        projection=projection,
        sizes=sizes,
        query_up=query_up,
        latent_norm=latent_norm,
        up=build_up_projection(loader, spec, f"{module}.kv_b_proj"),
        out=loader.row_parallel(loader.stored(f"{module}.o_proj", hidden, spec.heads * spec.value_size, spec.bias)),
        transform=HeadTransform(rotary=tables.rotary(spec.rope), cache_scales=(scale, scale)),
        params=AttentionParams(spec.scale, cache_scales=(scale, scale)),
        indexer=indexer,
    )


def build_up_projection(loader: WeightLoader, spec: LatentAttentionSpec, name: str) -> UpProjection:
    """It is small, and is kept in 16 bits whatever the checkpoint's format."""
    size = spec.nope_size + spec.value_size
    pieces = loader.stored(name, spec.heads * size, spec.latent_size).select_all(
        rows_of(loader.shard.share(spec.heads), size)
    )
    matrix, _ = loader.pack(pieces)
    loader.copier.wait(leaving=0)
    heads = dequantize(matrix, loader.copier.dtype).view(-1, size, spec.latent_size)
    keys = heads.new_zeros(len(heads), spec.rope_size + spec.latent_size, spec.nope_size + spec.rope_size)
    keys[:, : spec.rope_size, spec.nope_size :].diagonal(dim1=1, dim2=2).fill_(1)
    keys[:, spec.rope_size :, : spec.nope_size] = heads[:, : spec.nope_size].mT
    values = heads[:, spec.nope_size :].clone(memory_format=torch.contiguous_format)
    return UpProjection(keys, values, loader.lora_targets.add([piece.share for piece in pieces]))
