"""Rope's frequencies and ALiBi's slopes.

Frequencies are fixed at load, from `max_model_len`: a key in the cache must not depend on how long
its sequence later grows.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.engine.models.config import Config
from rayllm.engine.ops.attention.rope import Rotary


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # float32 [pairs], radians a position
    magnitude: float = 1.0
    interleaved: bool = False

    def tabulate(self, positions: int, device: torch.device) -> Rotary:
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), self.frequencies)
        table = torch.stack([angles.cos(), angles.sin()], dim=1).mul_(self.magnitude)
        return Rotary(table.to(device), self.interleaved)


def frequencies(base: float, size: int) -> Tensor:
    return 1 / base ** (torch.arange(0, size, 2, dtype=torch.float32) / size)


def read_rope(config: Config, head_size: int, interleaved: bool = False) -> Rope:
    """Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
    scaling = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    # A scaling added by hand to a newer file leaves the base behind in `rope_parameters`.
    for outer, keys in (config.section("rope_parameters"), SHARED_KEYS), (config, SHARED_KEYS + CONTEXT_KEYS):
        scaling = scaling.with_defaults(**{key: outer[key] for key in keys if outer.get(key)})
    scale = scaling.choose("rope_type" if scaling.get("rope_type") else "type", SCALINGS, "default")
    size = int(head_size * scaling.get("partial_rotary_factor", 1))
    scaled, magnitude = scale(scaling, scaling.get("rope_theta", 10000), size)
    return Rope(scaled, magnitude, interleaved)


def unscaled(scaling: Config, base: float, size: int) -> tuple[Tensor, float]:
    return frequencies(base, size), 1


def linear(scaling: Config, base: float, size: int) -> tuple[Tensor, float]:
    return frequencies(base, size) / scaling["factor"], 1


def dynamic(scaling: Config, base: float, size: int) -> tuple[Tensor, float]:
    scaling.require(alpha=None)
    excess = max(scaling.max_model_len / scaling["max_position_embeddings"] - 1, 0)
    return frequencies(base * (1 + scaling["factor"] * excess) ** (size / (size - 2)), size), 1


def llama3(scaling: Config, base: float, size: int) -> tuple[Tensor, float]:
    plain = frequencies(base, size)
    turns = plain * scaling.first(*CONTEXT_KEYS) / math.tau
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(plain / scaling["factor"], plain, kept), 1


def yarn(scaling: Config, base: float, size: int) -> tuple[Tensor, float]:
    scaling.require(mscale=None, mscale_all_dim=None, extrapolation_factor=1, attn_factor=1)
    trained, factor = scaling.first(*CONTEXT_KEYS), stretch(scaling)

    def pair_that_turns(times: float) -> float:
        return size / 2 * math.log(trained / (times * math.tau), base)

    first = pair_that_turns(scaling.get("beta_fast", 32))
    last = pair_that_turns(scaling.get("beta_slow", 1))
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    slowed = ((torch.arange(size // 2) - first) / (last - first or 1e-3)).clamp(0, 1)
    plain = frequencies(base, size)
    magnitude = scaling.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return torch.lerp(plain, plain / factor, slowed), magnitude


def long_rope(scaling: Config, base: float, size: int) -> tuple[Tensor, float]:
    scaling.require(short_mscale=None, long_mscale=None)
    trained = scaling.first(*CONTEXT_KEYS)
    key = "long_factor" if scaling.max_model_len > trained else "short_factor"
    if len(scaling[key]) != size // 2:
        raise scaling.refusal(key, f"It needs {size // 2} numbers, one for each pair.")
    magnitude = scaling.get("attention_factor", math.sqrt(1 + math.log(max(stretch(scaling), 1), trained)))
    return frequencies(base, size) / torch.tensor(scaling[key]), magnitude


def stretch(scaling: Config) -> float:
    return scaling.get("factor") or scaling["max_position_embeddings"] / scaling.first(*CONTEXT_KEYS)


SHARED_KEYS = ("rope_theta", "partial_rotary_factor")
CONTEXT_KEYS = ("original_max_position_embeddings", "max_position_embeddings")
SCALINGS = {
    "default": unscaled,
    "linear": linear,
    "dynamic": dynamic,
    "llama3": llama3,
    "yarn": yarn,
    "longrope": long_rope,
    "su": long_rope,
}


def alibi_slopes(heads: int, steepness: float = 8) -> tuple[float, ...]:
    """A geometric series for a power of two; further heads take the slopes that lie between."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return tuple(2 ** (-steepness * step / (2 * whole)) for step in steps)
