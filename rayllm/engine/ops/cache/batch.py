"""Turns a step's rows into tokens and positions, on the device."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import kernels


@dataclass(frozen=True)
class SlotTables:
    """What the device knows of the sequence in each slot. All int32, and [slots] unless stated."""

    tokens: Tensor  # [slots, over max_model_len]
    num_computed_tokens: Tensor
    pages: Tensor  # [slots, columns]; see `GroupLayout`
    adapters: Tensor  # the slot of its adapter; negative for none
    rope_offsets: Tensor  # from a position to its row of the rope table
    commits: Tensor  # up to where its recurrent state may take tokens in
    committed: Tensor  # and up to where it has
    block_size: int


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, row after row. Those past the last row are padding. All int32."""

    tables: SlotTables
    slots: Tensor  # [rows]
    starts: Tensor  # [rows + 1], each row's first token
    token_ids: Tensor  # [tokens], like the rest
    positions: Tensor
    rope_positions: Tensor
    token_slots: Tensor  # -1 for padding
    tails: Tensor  # for a row's last token in a fresh block: the positions left there, which it zeroes
    adapters: Tensor | None  # None if no token has one
    short: bool = False  # see `is_short`; it chooses a kernel, and changes no result
    shared: dict[Any, Any] = field(default_factory=dict)  # what one layer leaves for later ones


def prepare_inputs(
    tables: SlotTables,
    slots: Tensor,
    starts: Tensor,
    token_count: int,
    on_kernels: bool,
    adapted: bool = False,
    short: bool = False,
) -> Batch:
    """Takes each row's next positions from its slot, and counts them as computed.

    The kernels also take empty rows and padding, since a CUDA graph has one size.
    """
    if on_kernels:
        out = slots.new_empty(6, token_count)
        parts = tables.tokens, tables.num_computed_tokens, tables.adapters, tables.rope_offsets
        kernels().prepare_inputs(out, *parts, tables.block_size, slots, starts)
    else:
        out = prepare_inputs_reference(tables, slots, starts)
    token_ids, positions, rope_positions, token_slots, adapters, tails = out
    per_token = token_ids, positions, rope_positions, token_slots, tails
    return Batch(tables, slots, starts, *per_token, adapters if adapted else None, short)


def prepare_inputs_reference(tables: SlotTables, slots: Tensor, starts: Tensor) -> Tensor:
    scheduled = starts.diff()
    row = torch.repeat_interleave(scheduled)
    slot, index = slots[row], torch.arange(len(row), device=row.device).int() - starts[row]
    positions = tables.num_computed_tokens[slot] + index
    offsets = positions % tables.block_size
    tails = (tables.block_size - 1 - offsets) * ((index + 1 == scheduled[row]) & (offsets <= index))
    tables.num_computed_tokens[slots] += scheduled
    rope_positions = positions + tables.rope_offsets[slot]
    return torch.stack([tables.tokens[slot, positions], positions, rope_positions, slot, tables.adapters[slot], tails])
