"""The KV cache on the device, its second tier in host memory, and how large they can be."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rayllm.config import EngineConfig
from rayllm.engine.ops.cache.copy_pages import copy_blocks
from rayllm.engine.ops.common.transfer import upload
from rayllm.engine.rounding import ceil_div
from rayllm.engine.step import Step
from rayllm.errors import SetupError

GIB = 2**30
CPU_CACHE_BYTES = 2 * GIB
CONTEXT_BYTES = GIB  # the most that we put down to our own CUDA context; more is another process's
SPARE_BYTES = 350 * 2**20  # for CUDA graphs, kernels not loaded yet, and the allocator's fragments


@dataclass(frozen=True)
class BlockShape:
    layers: int
    kv_heads: int
    block_size: int
    head_size: int
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.of(1)) * self.dtype.itemsize

    def of(self, blocks: int) -> tuple[int, ...]:
        return self.layers, 2, blocks, self.kv_heads, self.block_size, self.head_size

    def allocate(self, blocks: int, device: torch.device) -> Tensor:
        # The kernels read whole blocks and weigh what is past the end by zero, so it must be finite.
        # The references read only what was written, and untouched pages cost a CPU nothing.
        make = torch.zeros if device.type == "cuda" else torch.empty
        return make(self.of(blocks), dtype=self.dtype, device=device)


class HostCache:
    def __init__(self, shape: BlockShape, blocks: int, device: torch.device) -> None:
        self.blocks = torch.empty(shape.of(blocks), dtype=shape.dtype, pin_memory=device.type == "cuda")

    def swap(self, step: Step, cache: Tensor) -> None:
        if step.swap_out:
            copy_blocks(cache, self.blocks, upload(step.swap_out, np.int32, cache.device))
        if step.swap_in:
            copy_blocks(self.blocks, cache, upload(step.swap_in, np.int32, cache.device))


def count_blocks(block_bytes: int, settings: EngineConfig, max_model_len: int, device: torch.device) -> int:
    """The device's number of blocks. On a GPU, torch must still hold the memory of a largest step."""
    needed = ceil_div(max_model_len, settings.block_size)
    if settings.num_gpu_blocks_override:
        blocks = settings.num_gpu_blocks_override
        remedy = f"raise num_gpu_blocks_override to {needed}"
    elif device.type == "cpu":
        return max(needed, CPU_CACHE_BYTES // block_bytes)
    else:
        blocks = max(0, gpu_bytes_left(settings.gpu_memory_utilization, device) // block_bytes)
        remedy = f"raise gpu_memory_utilization from {settings.gpu_memory_utilization}, or use more GPUs"
    if blocks < needed:
        tokens = blocks * settings.block_size
        raise SetupError(
            f"The KV cache holds {tokens} tokens, but max_model_len is {max_model_len}. "
            + (f"Lower max_model_len to {tokens}, or {remedy}." if tokens > 1 else f"To make room, {remedy}.")
        )
    return blocks


def gpu_bytes_left(utilization: float, device: torch.device) -> int:
    free, total = torch.cuda.mem_get_info(device)
    reserved = torch.cuda.memory_reserved(device)
    context = min(total - free - reserved, CONTEXT_BYTES)
    return min(int(total * utilization) - reserved - context, free) - SPARE_BYTES
