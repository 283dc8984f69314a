"""The indexer of sparse attention, which selects the positions that each token reads."""

import torch
from torch import Tensor

from rayllm.engine.ops.attention.kv_cache import KVCache, gather
from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.common.extension import kernels


def select_positions(queries: Tensor, weights: Tensor, cache: KVCache, batch: Batch) -> Tensor:
    """Gives int32 [tokens, top_k], ascending. A token with fewer positions fills only so many.

    A position's score is the sum over heads of weight * relu(query . key). Among equals the earlier wins.
    """
    if cache.plan is None:
        return select_positions_reference(queries, weights, cache, batch)
    selected = batch.positions.new_empty(len(queries), cache.shape.top_k)
    scores = selected.new_empty(min(len(queries), 2 * kernels().num_sms()), batch.tables.tokens.shape[1])
    kernels().select_positions(
        selected, scores, queries, weights, cache.keys, cache.block_table, batch.token_slots, batch.positions
    )
    return selected


def select_positions_reference(queries: Tensor, weights: Tensor, cache: KVCache, batch: Batch) -> Tensor:
    selected = batch.positions.new_zeros(len(queries), cache.shape.top_k)
    starts = batch.starts.tolist()
    for slot, start, end in zip(batch.slots, starts, starts[1:], strict=False):
        positions = torch.arange(int(batch.positions[end - 1]) + 1, device=queries.device)
        keys = gather(cache.keys, cache.locate(slot, positions[None]), scale=1)[0, 0]
        scores = (weights[start:end, None].float() @ (queries[start:end].float() @ keys.T).relu())[:, 0]
        scores.masked_fill_(positions > batch.positions[start:end, None], -torch.inf)
        best = scores.argsort(descending=True, stable=True)[:, : cache.shape.top_k]
        selected[start:end, : best.shape[1]] = best.sort().values
    return selected
