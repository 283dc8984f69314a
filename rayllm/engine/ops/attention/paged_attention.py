"""Causal attention over the paged KV cache, for rows of any width."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.common.extension import kernels
from rayllm.engine.ops.elementwise.fp8 import FP8, empty_rows, quantize


@dataclass(frozen=True)
class AttentionParams:
    """How a query's product with a key becomes a score."""

    scale: float
    window: int = 0  # a query sees this many positions, its own included; 0 for all
    soft_cap: float = 0.0  # cap * tanh(score / cap); 0 for none
    alibi_slopes: Tensor | None = None  # float32 [heads]; takes slope * distance off the score
    cache_scales: tuple[float, float] = (1.0, 1.0)  # of keys and of values, in an FP8 cache


def paged_attention(
    queries: Tensor, cache: Tensor, batch: Batch, scoring: AttentionParams, fp8_scale: float | None = None
) -> Tensor:
    """Queries [tokens, heads, size] read their sequence's cache. Gives [tokens, heads * size], quantized if asked."""
    plan = batch.plan
    if plan is None:
        return quantize(paged_attention_reference(queries, cache, batch, scoring), fp8_scale)
    key_scale, value_scale = scoring.cache_scales
    out = queries.new_empty(queries.shape[0], queries.shape[1] * queries.shape[2])
    quantized = None if fp8_scale is None else empty_rows(out, out.shape[1], fp8_scale)
    kernels().paged_attention(
        *(out, queries, cache, batch.tables.blocks),
        *(plan.counts, plan.items, plan.merges, plan.partials, plan.hopper),
        *(scoring.scale * key_scale, scoring.window, scoring.soft_cap, value_scale, scoring.alibi_slopes),
        *(quantized, fp8_scale or 0.0),
    )
    return out if quantized is None else quantized


def paged_attention_reference(queries: Tensor, cache: Tensor, batch: Batch, scoring: AttentionParams) -> Tensor:
    out, (_, _, kv_heads, _, size) = queries.new_empty(queries.shape), cache.shape
    for group in batch.groups:
        entries = cache.view(-1, size).index_select(0, group.entries(cache))
        keys, values = entries.view(2, len(group.tokens), kv_heads, -1, size)
        if cache.dtype == torch.uint8:
            keys, values = (x.view(FP8).float() * s for x, s in zip((keys, values), scoring.cache_scales, strict=True))
        parts = queries[group.tokens].float(), keys.float(), values.float()
        out[group.tokens] = attend_rows(*parts, group.positions, scoring).to(out.dtype)
    return out.flatten(1)


def attend_rows(queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor, scoring: AttentionParams) -> Tensor:
    """Queries [rows, width, heads, size] at positions [rows, width] read [rows, kv_heads, span, size]."""
    rows, width, heads, size = queries.shape
    _, kv_heads, span, _ = keys.shape
    grouped = queries.transpose(1, 2).reshape(rows, kv_heads, -1, size)
    distance = positions[:, None, :, None] - torch.arange(span, device=keys.device)
    seen = (distance >= 0) & (distance < scoring.window) if scoring.window else distance >= 0
    if width == 1 and not scoring.soft_cap and scoring.alibi_slopes is None:
        out = F.scaled_dot_product_attention(grouped, keys, values, seen, scale=scoring.scale)
        return out.reshape(queries.shape)
    scores = (grouped @ keys.mT).mul_(scoring.scale).view(rows, heads, width, span)
    if scoring.soft_cap:
        scores = torch.tanh(scores / scoring.soft_cap) * scoring.soft_cap
    if scoring.alibi_slopes is not None:
        scores -= scoring.alibi_slopes[:, None, None] * distance
    weights = F.softmax(scores.masked_fill_(~seen, -torch.inf), dim=-1).view(rows, kv_heads, -1, span)
    return (weights @ values).view(rows, heads, width, size).transpose(1, 2)
