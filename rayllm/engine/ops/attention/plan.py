"""Cuts a step's attention into work items, once for all layers of a shape. See `kernels/attention/plan.cu`."""

import operator
from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.common.extension import has_hopper_kernels, kernels
from rayllm.engine.rounding import ceil_div
from rayllm.errors import SetupError

BLOCK_SIZES = (8, 16, 32, 64, 128)
MAX_HEAD_SIZE = 576
HOPPER_HEADS = {(64, 64), (128, 128), (192, 128), (256, 256), (512, 512)}  # sizes of keys and of values
HOPPER_LATENT = (576, 512)
# The results of single splits that a step can hold. Further rows run their splits one after another.
MAX_PARTIALS, MAX_PARTIAL_BYTES = 4096, 96 << 20
SMALL_CASCADE = 64  # so few rows spread better over the SMs in items for one warpgroup
SPLIT_KEYS = 512  # as in kernels/attention/paged_attention.cuh
SHORT_TOKENS, SHORT_SPLITS = 4, 4


def is_short(num_computed_tokens: list[int], num_scheduled_tokens: list[int]) -> bool:
    """Whether a step reads so few keys that attention's latency counts, and not its bandwidth."""
    lengths = map(operator.add, num_computed_tokens, num_scheduled_tokens)
    return sum(num_scheduled_tokens) <= SHORT_TOKENS and sum(ceil_div(n, SPLIT_KEYS) for n in lengths) <= SHORT_SPLITS


@dataclass(frozen=True)
class AttentionShape:
    """Of one rank's share of a layer."""

    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    window: int = 0  # a query sees this many positions, its own included; 0 for all
    chunked: bool = False  # the window begins at a multiple of its size, and does not slide
    latent: bool = False  # the values are the keys' last columns
    top_k: int = 0  # sparse attention reads only so many keys
    sparse_block: int = 1  # which it selects in blocks of so many
    index_size: int = 0  # of the keys that its indexer caches, one for all heads

    @property
    def cached_sizes(self) -> tuple[int, int, int]:
        """The numbers of a position's keys, its values and its indexer's key."""
        return self.kv_heads * self.head_size, 0 if self.latent else self.kv_heads * self.value_size, self.index_size

    def first_keys(self, positions: Tensor) -> Tensor:
        if self.chunked:
            return positions - positions % self.window
        return (positions - self.window + 1).clamp(min=0) if self.window else torch.zeros_like(positions)


class AttentionPlan:
    """The device's list of items, and the scratch memory of splits that run in parallel."""

    def __init__(self, shape: AttentionShape, block_size: int, fp8: bool, tokens: int, device: torch.device) -> None:
        if block_size not in BLOCK_SIZES:
            raise SetupError(f"On a GPU, block_size must be one of {BLOCK_SIZES}, not {block_size}.")
        sizes = shape.head_size, shape.value_size
        if any(size % 8 or size > MAX_HEAD_SIZE for size in sizes):
            raise SetupError(
                f"The kernels take heads whose size is a multiple of 8 up to {MAX_HEAD_SIZE}; this model has "
                f'{shape.head_size}. Run it with dtype="float32".'
            )
        self.shape = shape
        is_built = sizes == HOPPER_LATENT if shape.latent else sizes in HOPPER_HEADS
        self.hopper = has_hopper_kernels() and is_built and not shape.top_k and not (fp8 and shape.head_size > 128)
        rows, ratio = 128 if self.hopper and shape.value_size <= 256 else 64, shape.heads // shape.kv_heads
        self.group = max(heads for heads in range(1, rows + 1) if ratio % heads == 0)  # that share an item
        self.item_tokens = rows // self.group
        partials = min(MAX_PARTIALS, MAX_PARTIAL_BYTES // (4 * shape.heads * shape.value_size))
        self.counts = torch.zeros(6, dtype=torch.int32, device=device)
        self.items = torch.empty(tokens + partials, 8, dtype=torch.int32, device=device)
        self.merges = torch.empty(partials, 4, dtype=torch.int32, device=device)
        self.partials = torch.empty(partials, shape.heads, shape.value_size + 4, dtype=torch.float32, device=device)
        self.readers = torch.empty(partials, 6, dtype=torch.int32, device=device)
        self.cascade_queries = torch.empty(partials, 3, dtype=torch.int32, device=device)

    def fill(self, batch: Batch, block_table: Tensor) -> None:
        """Any layer's table will do: rows that share a block share it in all."""
        shape = self.shape
        cascades = len(batch.slots) > 1 and self.item_tokens > 1 and not (shape.window or shape.top_k)
        kernels().plan_attention(
            *(self.counts, self.items, self.merges, self.readers if cascades else None),
            *(batch.token_slots if shape.top_k else batch.slots, batch.starts, batch.positions),
            *(block_table, batch.tables.block_size, self.item_tokens, shape.heads // self.group),
            *(shape.window, shape.chunked, shape.top_k, shape.sparse_block),
        )
        if cascades:
            tokens = max(64 // self.group, 2) if len(batch.slots) <= SMALL_CASCADE else self.item_tokens
            kernels().plan_cascade(self.counts, self.items, self.readers, self.cascade_queries, tokens)
