"""The layout of a recurrent state, and a step's rows for the layers that have one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.common.extension import kernels
from rayllm.engine.rounding import ceil_div, round_up

# As in `kernels/recurrent/recurrent.cuh`.
CHUNK, CONV_WIDTH, SLAB_BYTES = 16, 4, 8192


@dataclass(frozen=True)
class RecurrentShape:
    """Of one rank's share of a layer. Its inputs are [queries, keys, values, dt, and for the delta rule beta]."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    delta: bool

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def channels(self) -> int:
        return round_up(self.conv_channels + (1 + self.delta) * self.heads, 8)

    @property
    def state_slabs(self) -> int:
        return self.heads * self.value_size // 16

    def slabs(self, ring: int, itemsize: int) -> int:
        return self.state_slabs + ceil_div(self.channels, ring_width(ring, itemsize))


def ring_width(ring: int, itemsize: int) -> int:
    """The channels of which a slab holds the last `ring` positions."""
    return SLAB_BYTES // (ring * itemsize * 8) * 8


class RecurrentPlan:
    """`ring` positions of inputs are kept: from before the state's, to the newest."""

    def __init__(self, ring: int, on_kernels: bool) -> None:
        self.ring = ring
        self.on_kernels = on_kernels

    def fill(self, batch: Batch) -> None:
        """Leaves the rows, as `Row` of the kernels has them, and each chunk's row. Moves `committed` on."""
        tables, tokens = batch.tables, len(batch.positions)
        if self.on_kernels:
            rows = batch.slots.new_empty(min(len(batch.slots), len(tables.tokens)), 8)
            chunk_rows = rows.new_empty(1 + (tokens + len(rows) * (self.ring - CONV_WIDTH + CHUNK)) // CHUNK)
            kernels().plan_recurrence(
                rows, chunk_rows, tables.committed, tables.commits, batch.slots, batch.starts, batch.positions
            )
            batch.shared[self] = rows, chunk_rows
            return
        slots, first = batch.slots, batch.starts[:-1]
        committed, start = tables.committed[slots], batch.positions[first]
        end = start + batch.starts.diff()
        commit = tables.committed[slots] = tables.commits[slots].minimum(end - end % CHUNK).maximum(committed)
        batch.shared[self] = torch.stack([slots, first, committed, start, end, commit], 1).tolist()


@dataclass(frozen=True)
class StateCache:
    """One layer's view of the pool. A sequence's slabs run through the planes of each of its pages."""

    shape: RecurrentShape
    pool: Tensor  # bytes [planes, pages, piece]
    page_table: Tensor  # [slots, pages of a state]
    first_slab: int
    plan: RecurrentPlan
