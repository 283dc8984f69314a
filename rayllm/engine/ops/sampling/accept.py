"""Appends sampled tokens to their slots, and accepts the drafts that equal them."""

import torch
from torch import Tensor

from rayllm.engine.ops.cache.batch import SlotTables
from rayllm.engine.ops.common.extension import kernels


def accept(
    sampled: Tensor, positions: Tensor, samples: Tensor, row_count: int, width: int, tables: SlotTables
) -> Tensor:
    """Ends each row at the first sample that differs from its draft. The samples after it are void.

    samples is int64 [3, samples]: the slot of each, its row, and how many of that row's follow it.
    Gives the outcome, int32 [rows, 3 + width]: each row's slot, the positions of its first and last new token, and
    its tokens from the first on.
    """
    if not sampled.is_cuda:
        return outcome_of(accept_reference(sampled, positions, samples, tables), width, tables)
    outcome = sampled.new_empty(row_count, 3 + width)
    kernels().accept(outcome, sampled, positions, samples, tables.tokens, tables.num_computed_tokens)
    return outcome


def outcome_of(spans: Tensor, width: int, tables: SlotTables) -> Tensor:
    """Reads the tokens for an outcome's first three columns."""
    slots, first = spans[:, :2].long().T
    return torch.cat([spans, tables.tokens.unfold(1, width, 1)[slots, first]], dim=1)


def accept_reference(sampled: Tensor, positions: Tensor, samples: Tensor, tables: SlotTables) -> Tensor:
    slots, rows, later = samples
    row_slots, ends = slots[later == 0], positions[later == 0]
    misses = positions.where(sampled != tables.tokens[slots, positions], ends[rows])
    first, last = (ends.scatter_reduce(0, rows, candidates, "amin") for candidates in (positions, misses))
    tables.tokens[slots, positions] = sampled
    tables.num_computed_tokens[row_slots] = last
    return torch.stack([row_slots.int(), first, last], dim=1)
