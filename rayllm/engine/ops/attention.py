"""Causal attention over the paged KV cache, for rows of any width."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.ops.batch import Batch
from rayllm.engine.ops.extension import kernels
from rayllm.engine.ops.fp8 import FP8


@dataclass(frozen=True)
class Scoring:
    """How a query's product with a key becomes a score."""

    scale: float
    window: int = 0  # a query sees this many positions, its own included; 0 for all
    soft_cap: float = 0.0  # cap * tanh(score / cap); 0 for none
    alibi_slopes: Tensor | None = None  # float32 [heads]; takes slope * distance off the score
    cache_scales: tuple[float, float] = (1.0, 1.0)  # of keys and of values, in an FP8 cache


def attend(queries: Tensor, cache: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
    """Queries [tokens, heads, size] read their sequence's cache. Gives [tokens, heads * size]."""
    plan = batch.plan
    if plan is None:
        return attend_reference(queries, cache, batch, scoring)
    key_scale, value_scale = scoring.cache_scales
    out = queries.new_empty(queries.shape[0], queries.shape[1] * queries.shape[2])
    kernels().attend(
        *(out, queries, cache, batch.tables.blocks),
        *(plan.counts, plan.items, plan.merges, plan.partials, plan.hopper),
        *(scoring.scale * key_scale, scoring.window, scoring.soft_cap, value_scale, scoring.alibi_slopes),
    )
    return out


def attend_reference(queries: Tensor, cache: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
    rows, (_, blocks, kv_heads, _, size) = [], cache.shape
    entries = cache.view(-1, size)
    for row in batch.rows:
        keys, values = entries.index_select(0, row.entries(blocks, kv_heads)).view(
            2, kv_heads, row.length, size
        )
        if cache.dtype == torch.uint8:
            keys, values = (
                x.view(FP8).float() * s for x, s in zip((keys, values), scoring.cache_scales, strict=True)
            )
        rows.append(attend_row(queries[row.tokens].float(), keys.float(), values.float(), scoring))
    return torch.cat(rows).to(queries.dtype)


def attend_row(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    """The last positions of one sequence [width, heads, size] read it all [kv_heads, length, size]."""
    width, heads, size = queries.shape
    kv_heads, length, _ = keys.shape
    grouped = queries.transpose(0, 1).reshape(kv_heads, -1, size)
    if width == 1 and not (scoring.soft_cap or scoring.window) and scoring.alibi_slopes is None:
        return F.scaled_dot_product_attention(
            grouped[None], keys[None], values[None], scale=scoring.scale
        ).reshape(1, -1)
    scores = torch.bmm(grouped, keys.mT).mul_(scoring.scale).view(heads, width, length)
    if scoring.soft_cap:
        scores = torch.tanh(scores / scoring.soft_cap) * scoring.soft_cap
    if width > 1 or scoring.window or scoring.alibi_slopes is not None:
        positions = torch.arange(length, device=keys.device)
        distance = positions[-width:, None] - positions
        if scoring.alibi_slopes is not None:
            scores -= scoring.alibi_slopes[:, None, None] * distance
        scores.masked_fill_((distance < 0) | (distance >= (scoring.window or length)), -torch.inf)
    weights = F.softmax(scores, dim=-1).view(kv_heads, -1, length)
    return torch.bmm(weights, values).view(heads, width, size).transpose(0, 1).reshape(width, -1)
