"""What a step's images change in the forward pass: embeddings, positions, and who sees whom."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.ops.attention.kv_cache import KVCache, gather
from rayllm.engine.ops.attention.paged_attention import AttentionParams
from rayllm.engine.ops.attention.rope import HeadTransform, Rotary
from rayllm.engine.ops.cache.batch import Batch

IMAGES = "images"  # in `Batch.shared`, of a step that has any


@dataclass(frozen=True)
class ImageBlock:
    """The tokens of an image that all see one another."""

    slot: int
    token: int  # the first, in the step
    positions: range


@dataclass(frozen=True)
class MRope:
    rotary: Rotary  # the model's, by position
    axes: Tensor  # [pairs]: the axis with which each turns
    shifts: Tensor  # [tokens, 3]: from a token's rope position to its position on each axis

    def tabulate(self, positions: Tensor) -> Rotary:
        """A table with a row for each token of the step."""
        rows = (positions[:, None] + self.shifts)[:, None, self.axes].expand(-1, 2, -1)
        return replace(self.rotary, table=self.rotary.table.gather(0, rows))


@dataclass
class ImageInputs:
    tokens: Tensor  # those of the step that stand for an image
    features: Tensor | None  # [levels, those tokens, hidden]: their embeddings, then an addend for each early layer
    blocks: list[ImageBlock]
    blocks_in_full_layers: bool  # or only in those with a window
    mrope: MRope | None
    stand_in_id: int | None  # for per-layer embeddings, an image's tokens count as this one
    rotary: Rotary | None = None

    def begin(self, batch: Batch) -> None:
        """Before any layer, since the rope kernel reads its table while the kernel before it still runs."""
        if self.stand_in_id is not None:
            batch.token_ids.index_fill_(0, self.tokens, self.stand_in_id)
        if self.mrope:
            self.rotary = self.mrope.tabulate(batch.rope_positions)
            batch.rope_positions.copy_(torch.arange(len(batch.positions), device=self.tokens.device))

    def embed(self, x: Tensor) -> None:
        if self.features is not None:
            x.index_copy_(0, self.tokens, self.features[0])

    def add_after(self, layer: int, x: Tensor) -> None:
        """Qwen3-VL's DeepStack."""
        if self.features is not None and layer + 1 < len(self.features):
            x[self.tokens] += self.features[layer + 1]

    def transform(self, usual: HeadTransform) -> HeadTransform:
        return replace(usual, rotary=self.rotary) if self.rotary else usual

    def attend_within_blocks(self, out: Tensor, queries: Tensor, cache: KVCache, params: AttentionParams) -> Tensor:
        """Replaces the causal results of those tokens. Each block is one call, whatever else the step holds."""
        for block in self.blocks if cache.shape.window or self.blocks_in_full_layers else ():
            own = slice(block.token, block.token + len(block.positions))
            out[own] = attend_block(queries[own], block, cache, params)
        return out


def attend_block(queries: Tensor, block: ImageBlock, cache: KVCache, params: AttentionParams) -> Tensor:
    """Queries [tokens, heads, size] read the cache up to their image's end. A window limits only how far back."""
    shape, start, end = cache.shape, block.positions.start, block.positions.stop
    first = max(start - shape.window + 1, 0) if shape.window else 0
    read = torch.arange(first, end, device=queries.device)
    slot_mapping = cache.locate(read.new_full((1, 1), block.slot), read[None])
    keys, values = map(gather, (cache.keys, cache.values), (slot_mapping, slot_mapping), params.cache_scales)
    seen = None
    if shape.window:
        seen = (read >= shape.first_keys(read[start - first :, None])).repeat(shape.heads // shape.kv_heads, 1)
    grouped = queries.float().transpose(0, 1).reshape(1, shape.kv_heads, -1, shape.head_size)
    rows = F.scaled_dot_product_attention(grouped, keys, values, seen, scale=params.scale)
    return rows.reshape(shape.heads, len(queries), -1).transpose(0, 1).flatten(1) * params.output_scale
