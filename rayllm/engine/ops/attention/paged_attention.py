"""Causal attention over the paged KV cache, for prefill and decode alike."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.ops.attention.kv_cache import KVCache, gather
from rayllm.engine.ops.attention.plan import AttentionShape
from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.common.extension import kernels
from rayllm.engine.ops.elementwise.fp8 import empty_rows, quantize
from rayllm.engine.rounding import ceil_div, round_up

SPAN_STEP = 16  # a row's padding depends on its own length alone, so its sums do too
GROUP_SCORES = 2048  # for each head; what a group gathers then stays in a CPU's cache


@dataclass(frozen=True)
class AttentionParams:
    scale: float
    soft_cap: float = 0.0  # cap * tanh(score / cap); 0 for none
    alibi_slopes: Tensor | None = None  # float32 [heads]; takes slope * distance off the score
    sinks: Tensor | None = None  # float32 [heads]: the score of one more key, which has no value
    output_scale: float = 1.0
    cache_scales: tuple[float, float] = (1.0, 1.0)  # of keys and of values, in an FP8 cache


def paged_attention(
    queries: Tensor,
    cache: KVCache,
    batch: Batch,
    params: AttentionParams,
    selected: Tensor | None = None,
    fp8_scale: float | None = None,
) -> Tensor:
    """Queries [tokens, heads, size] read their sequence's cache. Gives [tokens, heads * value size].

    With `selected` [tokens, KV heads, count], a token reads only those blocks. With a scale, the result is quantized.
    """
    plan, shape = cache.plan, cache.shape
    if plan is None:
        return quantize(paged_attention_reference(queries, cache, batch, params, selected), fp8_scale)
    key_scale, value_scale = params.cache_scales
    out = queries.new_empty(len(queries), shape.heads * shape.value_size)
    quantized = None if fp8_scale is None else empty_rows(out, out.shape[1], fp8_scale)
    kernels().paged_attention(
        *(out, queries, cache.keys, cache.values, cache.block_table),
        *(plan.counts, plan.items, plan.cascade_queries, plan.merges, plan.partials),
        *(plan.hopper, batch.short, plan.group),
        *(params.scale * key_scale, shape.window, shape.chunked, params.soft_cap, value_scale * params.output_scale),
        *(params.alibi_slopes, params.sinks, selected, shape.sparse_block, quantized, fp8_scale or 0.0),
    )
    return out if quantized is None else quantized


@dataclass(frozen=True)
class RowGroup:
    """Rows with as many tokens, which the reference attends in one call."""

    tokens: Tensor  # [rows, tokens]
    slots: Tensor  # [rows, 1]
    read: Tensor  # [rows, span]: positions, padded with the last
    distances: Tensor  # [rows, 1, tokens, span]
    seen: Tensor  # the same shape


def group_rows(batch: Batch, shape: AttentionShape) -> list[RowGroup]:
    """This waits for the device."""
    arange = partial(torch.arange, device=batch.slots.device)
    firsts, lasts = shape.first_keys(batch.positions[batch.starts[:-1]]), batch.positions[batch.starts[1:] - 1]
    alike = defaultdict(list)
    for row, (count, span) in enumerate(zip(batch.starts.diff().tolist(), (lasts + 1 - firsts).tolist(), strict=True)):
        alike[count, round_up(span, SPAN_STEP)].append(row)

    def group(rows: list[int], count: int, span: int) -> RowGroup:
        tokens, keys = batch.starts[rows, None] + arange(count), firsts[rows, None] + arange(span)
        positions = batch.positions[tokens][:, None, :, None]
        distances = positions - keys[:, None, None]
        seen = (distances >= 0) & (keys[:, None, None] >= shape.first_keys(positions))
        return RowGroup(tokens, batch.slots[rows, None], keys.minimum(lasts[rows, None]), distances, seen)

    groups = []
    for (count, span), rows in alike.items():
        size = max(1, GROUP_SCORES // (count * span))
        groups += [group(rows[at : at + size], count, span) for at in range(0, len(rows), size)]
    return groups


def paged_attention_reference(
    queries: Tensor, cache: KVCache, batch: Batch, params: AttentionParams, selected: Tensor | None = None
) -> Tensor:
    if (key := (cache.shape, cache.block_table.data_ptr())) not in batch.shared:
        groups = group_rows(batch, cache.shape)
        batch.shared[key] = [(group, cache.locate(group.slots, group.read)) for group in groups]
    out = queries.new_empty(*queries.shape[:2], cache.shape.value_size)
    for group, places in batch.shared[key]:
        keys = gather(cache.keys, places, params.cache_scales[0])
        values = gather(cache.values, places, params.cache_scales[1])
        seen = group.seen if selected is None else group.seen & selection_mask(selected, group, cache.shape)
        rows = attend_rows(queries[group.tokens].float(), keys, values, group.distances, seen, params)
        out[group.tokens] = (rows * params.output_scale).to(out.dtype)
    return out.flatten(1)


def selection_mask(selected: Tensor, group: RowGroup, shape: AttentionShape) -> Tensor:
    """[rows, heads, tokens, span]"""
    blocks, span = selected[group.tokens].transpose(1, 2).long(), group.read.shape[1]
    chosen = group.seen.new_zeros(*blocks.shape[:3], ceil_div(span, shape.sparse_block)).scatter_(3, blocks, True)
    return chosen.repeat_interleave(shape.sparse_block, 3)[..., :span].repeat_interleave(
        shape.heads // shape.kv_heads, 1
    )


def attend_rows(
    queries: Tensor, keys: Tensor, values: Tensor, distances: Tensor, seen: Tensor, params: AttentionParams
) -> Tensor:
    """Queries [rows, tokens, heads, size] read [rows, kv_heads, span, size]."""
    rows, tokens, heads, size = queries.shape
    _, kv_heads, span, _ = keys.shape
    grouped = queries.transpose(1, 2).reshape(rows, kv_heads, -1, size)
    if tokens == 1 and not params.soft_cap and params.alibi_slopes is None and params.sinks is None:
        mask = seen.view(rows, kv_heads, -1, span) if seen.shape[1] > 1 else seen
        out = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=params.scale)
        return out.reshape(rows, 1, heads, -1)
    scores = (grouped @ keys.mT).mul_(params.scale).view(rows, heads, tokens, span)
    if params.soft_cap:
        scores = torch.tanh(scores / params.soft_cap) * params.soft_cap
    if params.alibi_slopes is not None:
        scores -= params.alibi_slopes[:, None, None] * distances
    probs = F.softmax(scores.masked_fill_(~seen, -torch.inf), dim=-1)
    if params.sinks is not None:
        probs *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - params.sinks[:, None, None])
    return (probs.view(rows, kv_heads, -1, span) @ values).view(rows, heads, tokens, -1).transpose(1, 2)
