"""Causal attention over the paged KV cache, for rows of any width."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.engine.ops.batch import Batch


@dataclass(frozen=True)
class Scoring:
    """How a query's product with a key becomes a score."""

    scale: float
    window: int = 0  # a query sees this many positions, its own included; 0 for all
    soft_cap: float = 0.0  # cap * tanh(score / cap); 0 for none
    alibi_slopes: Tensor | None = None  # float32 [heads]; takes slope * distance off the score


def attend(queries: Tensor, cache: Tensor, batch: Batch, scoring: Scoring) -> Tensor:
    """Queries [tokens, heads, size] read their sequence's cache. Gives [tokens, heads * size]."""
    out = queries.new_empty(queries.shape)
    group = queries.shape[1] // cache.shape[2]
    starts = batch.starts.tolist()
    for slot, start, end in zip(batch.slots.tolist(), starts, starts[1:], strict=False):
        positions = batch.positions[start:end]
        length = int(positions[-1]) + 1
        blocks = batch.tables.blocks[slot, : -(-length // cache.shape[3])]
        keys, values = cache[:, blocks].transpose(1, 2).flatten(2, 3)[:, :, :length].repeat_interleave(group, 1)
        scores = queries[start:end].transpose(0, 1).float() @ keys.float().mT * scoring.scale
        distance = positions[:, None] - torch.arange(length, device=cache.device)
        if scoring.soft_cap:
            scores = torch.tanh(scores / scoring.soft_cap) * scoring.soft_cap
        if scoring.alibi_slopes is not None:
            scores -= scoring.alibi_slopes[:, None, None] * distance
        scores.masked_fill_((distance < 0) | (distance >= (scoring.window or length)), -torch.inf)
        out[start:end] = (scores.softmax(-1) @ values.float()).transpose(0, 1)
    return out.flatten(1)
