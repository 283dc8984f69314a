"""Turns a step's rows into tokens, positions and places in the cache, on the device."""

from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

from rayllm.engine.ops.extension import kernels
from rayllm.engine.ops.plan import AttentionPlan


@dataclass(frozen=True)
class SlotTables:
    """What the device knows of the sequence in each slot. All int32."""

    tokens: Tensor  # [slots, over max_model_len]
    computed: Tensor  # [slots], positions in the cache
    blocks: Tensor  # [slots, most blocks of a sequence]
    adapters: Tensor  # [slots], the slot of its adapter; negative for none
    block_size: int


@dataclass(frozen=True)
class Row:
    tokens: slice
    length: int  # of the sequence, this row included
    blocks: Tensor
    block_size: int
    known_entries: dict[tuple[int, int], Tensor] = field(default_factory=dict)  # for the later layers

    def entries(self, cache_blocks: int, kv_heads: int) -> Tensor:
        """Where [keys or values, kv_heads, length] are among a layer's vectors."""
        if (shape := (cache_blocks, kv_heads)) not in self.known_entries:
            count = partial(torch.arange, device=self.blocks.device)
            pages = (count(2)[:, None, None] * cache_blocks + self.blocks) * kv_heads + count(kv_heads)[
                :, None
            ]
            places = pages[..., None] * self.block_size + count(self.block_size)
            self.known_entries[shape] = places.flatten(2)[..., : self.length].flatten()
        return self.known_entries[shape]


@dataclass(frozen=True)
class Batch:
    """The positions of one step, row after row. Tokens past the last row are padding."""

    tables: SlotTables
    slots: Tensor  # [rows]
    starts: Tensor  # [rows + 1], each row's first token
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    places: Tensor  # [tokens], block * block_size + offset; -1 for padding
    adapters: Tensor | None  # [tokens]; None if no token has one
    plan: AttentionPlan | None  # only the kernels have one

    @cached_property
    def rows(self) -> list[Row]:
        """The rows as the references need them. This waits for the device."""
        starts = self.starts.tolist()
        lengths = (self.positions[self.starts[1:] - 1] + 1).tolist()
        size = self.tables.block_size
        return [
            Row(slice(start, end), length, self.tables.blocks[slot, : -(-length // size)].long(), size)
            for slot, start, end, length in zip(
                self.slots.tolist(), starts, starts[1:], lengths, strict=False
            )
        ]

    @cached_property
    def blocks_and_offsets(self) -> tuple[Tensor, Tensor]:
        places = self.places.long()
        return places // self.tables.block_size, places % self.tables.block_size


def advance(
    tables: SlotTables,
    slots: Tensor,
    starts: Tensor,
    token_count: int,
    plan: AttentionPlan | None = None,
    adapted: bool = False,
) -> Batch:
    """Takes each row's next positions from its slot, and counts them as computed.

    The kernels, which need a plan, also take empty rows and padding: a CUDA graph has one size.
    """
    if plan is None:
        out = advance_reference(tables, slots, starts)
    else:
        out = slots.new_empty(4, token_count)
        parts = tables.tokens, tables.computed, tables.blocks, tables.adapters
        kernels().advance(out, *parts, tables.block_size, slots, starts)
        plan.fill(slots, starts, positions=out[1])
    token_ids, positions, places, adapters = out
    return Batch(tables, slots, starts, token_ids, positions, places, adapters if adapted else None, plan)


def advance_reference(tables: SlotTables, slots: Tensor, starts: Tensor) -> Tensor:
    widths = starts.diff()
    row = torch.repeat_interleave(widths)
    slot = slots[row]
    positions = tables.computed[slot] + torch.arange(len(row), device=row.device).int() - starts[row]
    size = tables.block_size
    places = tables.blocks[slot, positions // size] * size + positions % size
    tables.computed[slots] += widths
    return torch.stack([tables.tokens[slot, positions], positions, places, tables.adapters[slot]])
