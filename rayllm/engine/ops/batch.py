"""Turns a step's rows into tokens, positions and places in the cache, on the device."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SlotTables:
    """What the device knows of the sequence in each slot. All int32."""

    tokens: Tensor  # [slots, max_model_len + 1]
    computed: Tensor  # [slots], positions in the cache
    blocks: Tensor  # [slots, most blocks of a sequence]
    block_size: int


@dataclass(frozen=True)
class Batch:
    """The positions of one step, row after row. Tokens past the last row are padding."""

    tables: SlotTables
    slots: Tensor  # [rows]
    starts: Tensor  # [rows + 1], each row's first token
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    places: Tensor  # [tokens], block * block_size + offset; -1 for padding


def advance(tables: SlotTables, slots: Tensor, starts: Tensor, token_count: int) -> Batch:
    """Takes each row's next positions from its slot, and counts them as computed."""
    widths = starts.diff()
    row = torch.repeat_interleave(widths)
    slot = slots[row]
    positions = tables.computed[slot] + torch.arange(len(row), device=row.device).int() - starts[row]
    size = tables.block_size
    places = tables.blocks[slot, positions // size] * size + positions % size
    tables.computed[slots] += widths
    return Batch(tables, slots, starts, tables.tokens[slot, positions], positions, places)
