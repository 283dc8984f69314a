"""The way into the KV cache: the heads' norm, rope, and the write."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.engine.ops.attention.kv_cache import KVCache
from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.common.extension import kernels
from rayllm.engine.ops.elementwise.fp8 import to_fp8
from rayllm.engine.ops.elementwise.norm import Norm, normalize_reference


@dataclass(frozen=True)
class Rotary:
    table: Tensor  # float32 [positions, 2, pairs]: cosines, then sines. Later dimensions do not rotate.
    interleaved: bool  # pairs are neighbours, not halves


@dataclass(frozen=True)
class HeadTransform:
    """What happens to the heads between their projection and attention, in this order."""

    norm: Norm | None = None  # a row of weights for each query head, then each key head, and perhaps each value head
    rotary: Rotary | None = None
    query_scales: Tensor | None = None  # float32 [positions]
    cache_scales: tuple[float, float] = (1.0, 1.0)  # an FP8 cache holds keys and values divided by these


def rope_and_cache(
    q: Tensor, k: Tensor | None, v: Tensor | None, transform: HeadTransform, cache: KVCache, batch: Batch
) -> None:
    """Changes the queries in place, and stores the keys and values. All are [tokens, heads, size]."""
    if cache.plan is None:
        return rope_and_cache_reference(q, k, v, transform, cache, batch)
    rotary, norm = transform.rotary, transform.norm
    kernels().rope_and_cache(
        *(q, k, v, cache.keys, cache.values, cache.block_table),
        *(batch.token_slots, batch.positions, batch.rope_positions, batch.tails),
        *((rotary.table, rotary.interleaved) if rotary else (None, False)),
        transform.query_scales,
        *((norm.weight, norm.eps, norm.centered, norm.weight_offset) if norm else (None, 0.0, False, 0.0)),
        *map(float, transform.cache_scales),
    )


def rope_and_cache_reference(
    q: Tensor, k: Tensor | None, v: Tensor | None, transform: HeadTransform, cache: KVCache, batch: Batch
) -> None:
    """It leaves the rest of a fresh block as it is, since the reference of attention never reads there."""
    given = [x for x in (q, k, v) if x is not None]
    if norm := transform.norm:
        normed = normalize_reference(torch.cat(given, 1)[:, : len(norm.weight)], norm)
        for x, new in zip(given, normed.tensor_split([q.shape[1], q.shape[1] + cache.shape.kv_heads], 1), strict=False):
            x[:, : new.shape[1]] = new
    for x in given[:2] if transform.rotary else ():
        rotate(x, transform.rotary, batch.rope_positions)  # type: ignore[arg-type]
    if transform.query_scales is not None:
        q *= transform.query_scales[batch.positions, None, None]
    pages, offsets = cache.locate(batch.token_slots, batch.positions)
    for x, paged, scale in zip(given[1:], (cache.keys, cache.values), transform.cache_scales, strict=False):
        is_fp8 = paged.dtype == torch.uint8
        paged[pages, :, offsets] = to_fp8(x.float() * (1 / scale)).view(torch.uint8) if is_fp8 else x


def rotate(x: Tensor, rotary: Rotary, positions: Tensor) -> None:
    cos, sin = rotary.table[positions, :, None].unbind(1)
    pairs = x[..., : 2 * cos.shape[-1]]
    a, b = (pairs[..., ::2], pairs[..., 1::2]) if rotary.interleaved else pairs.chunk(2, dim=-1)
    rotated = torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(b * cos, a, sin)
    a.copy_(rotated[0])
    b.copy_(rotated[1])
