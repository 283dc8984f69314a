"""Draws tokens with no generator state: the argmax of the kept logits plus hashed Gumbel noise."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rayllm.engine.ops.common.extension import kernels

GREEDY_BELOW, PARTS = 1e-5, 16  # as in kernels/sampling/sample.cu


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
        scaled = (values.astype(np.float64) - values.max()) / temperature
        kept = np.flatnonzero(scaled >= lowest_kept(scaled, int(top_k), top_p, min_p))
        tokens.append(kept[(scaled[kept] + gumbel(seed, position, kept)).argmax()])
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


def gumbel(seed: int, position: int, token_ids: np.ndarray) -> np.ndarray:
    key = mix64(mix64(seed) + position)
    bits = mix32(mix32(token_ids.astype(np.uint32) ^ np.uint32(key % 2**32)) + np.uint32(key >> 32))
    # Small values give the greatest noise, and float32 is finest there.
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * np.float32(2**-32), np.float32(1 - 2**-24))
    return -np.log(-np.log1p(-uniform))


def mix64(x: int) -> int:
    """SplitMix64."""
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def mix32(x: np.ndarray) -> np.ndarray:
    """MurmurHash3's finalizer."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16
