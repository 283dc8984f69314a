"""Turns a step's rows into tokens, positions and places in the cache, on the device."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

from rayllm.engine.ops.attention.plan import AttentionPlan
from rayllm.engine.ops.common.extension import kernels
from rayllm.engine.rounding import round_up

SPAN_STEP = 16  # a row's padding depends on its own length alone, so its sums do too
GROUP_SCORES = 2048  # for each head; what a group gathers then stays in a CPU's cache


@dataclass(frozen=True)
class SlotTables:
    """What the device knows of the sequence in each slot. All int32."""

    tokens: Tensor  # [slots, over max_model_len]
    num_computed_tokens: Tensor  # [slots], positions in the cache
    blocks: Tensor  # [slots, most blocks of a sequence]
    adapters: Tensor  # [slots], the slot of its adapter; negative for none
    block_size: int


@dataclass(frozen=True)
class RowGroup:
    """Rows of one width, which the reference attends in one call. Each is padded with its last position."""

    tokens: Tensor  # [rows, width]
    positions: Tensor  # [rows, width]
    blocks: Tensor  # [rows, span], of each position that is read
    offsets: Tensor  # [rows, span]
    known_entries: dict[torch.Size, Tensor] = field(default_factory=dict)  # for the later layers

    def entries(self, cache: Tensor) -> Tensor:
        """Where [keys or values, rows, kv_heads, span] are among a layer's vectors."""
        if cache.shape not in self.known_entries:
            (_, blocks, kv_heads, block_size, _), device = cache.shape, cache.device
            pages = torch.stack([self.blocks, self.blocks + blocks])[:, :, None] * kv_heads
            pages = pages + torch.arange(kv_heads, device=device)[:, None]
            self.known_entries[cache.shape] = (pages * block_size + self.offsets[:, None]).flatten()
        return self.known_entries[cache.shape]


@dataclass(frozen=True)
class Batch:
    """The positions of one step, row after row. Tokens past the last row are padding."""

    tables: SlotTables
    slots: Tensor  # [rows]
    starts: Tensor  # [rows + 1], each row's first token
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slot_mapping: Tensor  # [tokens], block * block_size + offset; -1 for padding
    adapters: Tensor | None  # [tokens]; None if no token has one
    plan: AttentionPlan | None  # only the kernels have one

    @cached_property
    def groups(self) -> list[RowGroup]:
        """The rows as the reference needs them. This waits for the device."""
        widths = self.starts.diff().tolist()
        lengths = (self.positions[self.starts[1:] - 1] + 1).tolist()
        alike = defaultdict(list)
        for row, (width, length) in enumerate(zip(widths, lengths, strict=True)):
            alike[width, round_up(length, SPAN_STEP)].append(row)
        groups = []
        for (width, span), rows in alike.items():
            most = max(1, GROUP_SCORES // (width * span))
            groups += [self.group(rows[at : at + most], width, span) for at in range(0, len(rows), most)]
        return groups

    def group(self, rows: list[int], width: int, span: int) -> RowGroup:
        count = partial(torch.arange, device=self.slots.device)
        size = self.tables.block_size
        tokens = self.starts[rows, None] + count(width)
        positions = self.positions[tokens]
        read = count(span).minimum(positions[:, -1:])
        blocks = self.tables.blocks[self.slots[rows, None], read // size].long()
        return RowGroup(tokens, positions, blocks, read % size)

    @cached_property
    def blocks_and_offsets(self) -> tuple[Tensor, Tensor]:
        slot_mapping = self.slot_mapping.long()
        return slot_mapping // self.tables.block_size, slot_mapping % self.tables.block_size


def prepare_inputs(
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
        out = prepare_inputs_reference(tables, slots, starts)
    else:
        out = slots.new_empty(4, token_count)
        parts = tables.tokens, tables.num_computed_tokens, tables.blocks, tables.adapters
        kernels().prepare_inputs(out, *parts, tables.block_size, slots, starts)
        plan.fill(slots, starts, positions=out[1])
    token_ids, positions, slot_mapping, adapters = out
    return Batch(tables, slots, starts, token_ids, positions, slot_mapping, adapters if adapted else None, plan)


def prepare_inputs_reference(tables: SlotTables, slots: Tensor, starts: Tensor) -> Tensor:
    widths = starts.diff()
    row = torch.repeat_interleave(widths)
    slot = slots[row]
    positions = tables.num_computed_tokens[slot] + torch.arange(len(row), device=row.device).int() - starts[row]
    size = tables.block_size
    slot_mapping = tables.blocks[slot, positions // size] * size + positions % size
    tables.num_computed_tokens[slots] += widths
    return torch.stack([tables.tokens[slot, positions], positions, slot_mapping, tables.adapters[slot]])
