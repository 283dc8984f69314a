"""Draws tokens with no generator state: the argmax of the kept logits plus hashed Gumbel noise."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import kernels

GREEDY_BELOW, PARTS = 1e-5, 16  # as in kernels/sampling/sample.cu
ROUNDING = 1e-3  # far more than float32 loses in the noise


@dataclass(frozen=True)
class SamplingTables:
    """How the sequence in each slot draws."""

    settings: Tensor  # float32 [slots, 4]: temperature, top_k (0 for all), top_p, min_p
    seeds: Tensor  # int64 [slots]


def sample(logits: Tensor, slots: Tensor, positions: Tensor, tables: SamplingTables) -> Tensor:
    """Draws the token at each row's position, as int32. slots is int64, and positions int32.

    min_p and top_k cut first, and top_p cuts what is left. Equal logits are kept or cut together.
    """
    if not logits.is_cuda:
        return sample_reference(logits, slots, positions, tables)
    out, parts = torch.empty_like(positions), positions.new_empty(len(positions), PARTS, 4)
    kernels().sample(out, logits, slots, positions, tables.settings, tables.seeds, parts)
    return out


def sample_reference(logits: Tensor, slots: Tensor, positions: Tensor, tables: SamplingTables) -> Tensor:
    rows = zip(tables.settings[slots].tolist(), tables.seeds[slots].tolist(), positions.tolist(), strict=True)
    tokens = []
    for row, ((temperature, top_k, top_p, min_p), seed, position) in zip(logits, rows, strict=True):
        values = row.float().cpu().numpy()
        if temperature < GREEDY_BELOW or not np.isfinite(values.max()):
            tokens.append(values.argmax())
            continue
        scaled = values.astype(np.float64)
        scaled -= values.max()
        scaled /= temperature
        if (floor := lowest_kept(scaled, int(top_k), top_p, min_p)) > -np.inf:
            kept = np.flatnonzero(scaled >= floor)
            tokens.append(kept[gumbel_argmax(scaled[kept], uniform(seed, position, kept))])
        else:
            tokens.append(gumbel_argmax(scaled, uniform(seed, position, np.arange(len(scaled), dtype=np.uint32))))
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def lowest_kept(scaled: np.ndarray, top_k: int, top_p: float, min_p: float) -> float:
    """The least of the scaled logits, whose greatest is 0, that may be drawn."""
    floor = np.log(min_p) if min_p else -np.inf
    if 0 < top_k < len(scaled):
        floor = max(floor, np.partition(scaled, -top_k)[-top_k])
    if top_p < 1 and len(descending := np.sort(scaled[scaled >= floor])[::-1]):
        mass = np.exp(descending).cumsum()
        floor = descending[mass.searchsorted(top_p * mass[-1])]
    return float(floor)


def gumbel_argmax(scaled: np.ndarray, uniforms: np.ndarray) -> int:
    """The noise is costly, and at most -log(u). So it is worked out only where that bound could win."""
    bounds = scaled - np.log(uniforms)
    best = bounds.argmax(keepdims=True)
    near = np.flatnonzero(bounds >= scaled[best] + gumbel(uniforms[best]) - ROUNDING)
    return int(near[(scaled[near] + gumbel(uniforms[near])).argmax()])


def gumbel(uniforms: np.ndarray) -> np.ndarray:
    """Small values give the greatest noise, and float32 is finest there."""
    return -np.log(-np.log1p(-np.minimum(uniforms, np.float32(1 - 2**-24))))


def uniform(seed: int, position: int, token_ids: np.ndarray) -> np.ndarray:
    key = mix64(mix64(seed) + position)
    bits = mix32(token_ids.astype(np.uint32, copy=False) ^ np.uint32(key % 2**32))
    bits += np.uint32(key >> 32)
    uniforms = mix32(bits).astype(np.float32)
    uniforms += 0.5
    uniforms *= np.float32(2**-32)
    return uniforms


def mix64(x: int) -> int:
    """SplitMix64."""
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def mix32(x: np.ndarray) -> np.ndarray:
    """MurmurHash3's finalizer, in place."""
    x ^= x >> 16
    x *= np.uint32(0x85EBCA6B)
    x ^= x >> 13
    x *= np.uint32(0xC2B2AE35)
    x ^= x >> 16
    return x
