"""Cuts a step's attention into items of work, once for all layers. See `kernels/attention/paged_attention.cuh`."""

import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import has_hopper_kernels, kernels
from rayllm.errors import SetupError

BLOCK_SIZES = (8, 16, 32, 64, 128)
PARTIALS = 4096  # results of single segments that a step can hold; further rows run unsplit


class AttentionPlan:
    """The device's list of items, and the scratch memory of the rows that were split."""

    def __init__(
        self, heads: int, kv_heads: int, head_size: int, block_size: int, tokens: int, device: torch.device
    ) -> None:
        if block_size not in BLOCK_SIZES:
            raise SetupError(f"On a GPU, block_size must be one of {BLOCK_SIZES}, not {block_size}.")
        self.hopper = has_hopper_kernels() and head_size in (64, 128)
        rows, group = 128 if self.hopper else 64, heads // kv_heads
        if head_size % 8 or head_size > 256 or group > rows:
            raise SetupError(
                f"On this GPU the kernels take heads whose size is a multiple of 8 up to 256, and up to "
                f"{rows} heads to a key; this model has size {head_size} and {group} to a key. "
                'Run it with dtype="float32".'
            )
        self.kv_heads = kv_heads
        self.item_tokens = rows // group
        self.counts = torch.zeros(3, dtype=torch.int32, device=device)
        self.items = torch.empty(tokens + PARTIALS, 8, dtype=torch.int32, device=device)
        self.merges = torch.empty(PARTIALS, 4, dtype=torch.int32, device=device)
        self.partials = torch.empty(PARTIALS, heads, head_size + 4, dtype=torch.float32, device=device)

    def fill(self, slots: Tensor, starts: Tensor, positions: Tensor) -> None:
        kernels().plan_attention(
            self.counts, self.items, self.merges, slots, starts, positions, self.item_tokens, self.kv_heads
        )
