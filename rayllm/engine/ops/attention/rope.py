"""Rotary positions, applied on the way into the KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.common.extension import kernels, uses_kernels
from rayllm.engine.ops.elementwise.fp8 import to_fp8


@dataclass(frozen=True)
class Rotary:
    table: Tensor  # float32 [positions, 2, pairs]: cosines, then sines. Later dimensions do not turn.
    interleaved: bool  # pairs are neighbours, not halves


def rope_and_cache(
    qkv: Tensor, rotary: Rotary | None, batch: Batch, cache: Tensor, scales: tuple[float, float] = (1, 1)
) -> Tensor:
    """Writes keys and values to the cache, and returns the queries, which are a slice of qkv.

    qkv is [tokens, heads + 2 * kv_heads, size], and cache [2, blocks, kv_heads, block_size, size].
    A cache of bytes holds FP8 numbers, divided by the scales of keys and of values.
    """
    if uses_kernels(qkv):
        table, interleaved = (rotary.table, rotary.interleaved) if rotary else (None, False)
        kernels().rope_and_cache(
            qkv, table, interleaved, batch.positions, batch.slot_mapping, cache, *map(float, scales)
        )
    else:
        rope_and_cache_reference(qkv, rotary, batch, cache, scales)
    return qkv[:, : -2 * cache.shape[2]]


def rope_and_cache_reference(
    qkv: Tensor, rotary: Rotary | None, batch: Batch, cache: Tensor, scales: tuple[float, float] = (1, 1)
) -> None:
    kv_heads = cache.shape[2]
    if rotary:
        cos, sin = rotary.table[batch.positions, :, None].unbind(1)
        turning = qkv[:, :-kv_heads, : 2 * cos.shape[-1]]
        a, b = (turning[..., ::2], turning[..., 1::2]) if rotary.interleaved else turning.chunk(2, dim=-1)
        turned = torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(b * cos, a, sin)
        a.copy_(turned[0])
        b.copy_(turned[1])
    blocks, offsets = batch.blocks_and_offsets
    entries = qkv[:, -2 * kv_heads :].unflatten(1, (2, kv_heads))
    if cache.dtype == torch.uint8:
        inverses = torch.tensor([1 / scale for scale in scales], device=qkv.device)
        entries = to_fp8(entries * inverses[:, None, None]).view(torch.uint8)
    cache[:, blocks, :, offsets] = entries
