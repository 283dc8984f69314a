"""Rope's frequencies and ALiBi's slopes.

A key in the cache must not depend on how long its sequence later grows. So where the frequencies do,
there are two sets, and a sequence that outgrows the first is computed anew with the second.
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from rayllm.engine.models.config import Config
from rayllm.engine.ops.attention.rope import Rotary


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # float32 [pairs], radians a position
    magnitude: float = 1.0
    interleaved: bool = False
    switch: int = 0  # a sequence of more tokens than this takes the long frequencies
    long_frequencies: Tensor | None = None

    @property
    def gain(self) -> float:
        """The most by which it can enlarge a number."""
        return self.magnitude * math.sqrt(2)

    def tabulate(self, positions: int, device: torch.device) -> Rotary:
        """The long frequencies begin at row `switch`."""
        counts = torch.arange(positions, dtype=torch.float32, device=device)[:, None]
        angles = counts * self.frequencies.to(device)
        if self.long_frequencies is not None:
            angles = torch.cat([angles[: self.switch], counts * self.long_frequencies.to(device)])
        return Rotary(torch.stack([angles.cos(), angles.sin()], dim=1).mul_(self.magnitude), self.interleaved)


@dataclass(frozen=True)
class QueryScaling:
    """Queries are multiplied by 1 + beta * ln(1 + (position + shift) // period)."""

    beta: float
    period: int
    shift: int = 0


@dataclass(frozen=True)
class PositionTables:
    """Makes each table once, for all the layers that use it."""

    positions: int
    device: torch.device
    rotaries: dict[Rope, Rotary] = field(default_factory=dict)
    query_scales: dict[QueryScaling, Tensor] = field(default_factory=dict)

    def rotary(self, rope: Rope | None) -> Rotary | None:
        if rope and rope not in self.rotaries:
            self.rotaries[rope] = rope.tabulate(self.positions, self.device)
        return self.rotaries[rope] if rope else None

    def scales(self, scaling: QueryScaling | None) -> Tensor | None:
        if scaling and scaling not in self.query_scales:
            periods = (torch.arange(self.positions, device=self.device) + scaling.shift) // scaling.period
            self.query_scales[scaling] = 1 + scaling.beta * periods.float().log1p()
        return self.query_scales[scaling] if scaling else None


def frequencies(base: float, size: int) -> Tensor:
    return 1 / base ** (torch.arange(0, size, 2, dtype=torch.float32) / size)


def rope_settings(config: Config) -> Config:
    """Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
    scaling = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    # A scaling added by hand to a newer file leaves the base behind in `rope_parameters`.
    for outer, keys in (config.section("rope_parameters"), SHARED_KEYS), (config, SHARED_KEYS + CONTEXT_KEYS):
        scaling = scaling.with_defaults(**{key: outer[key] for key in keys if outer.get(key)})
    return scaling.with_defaults(rope_type=scaling.get("type"))


def read_rope(config: Config, head_size: int, interleaved: bool = False) -> Rope:
    scaling = rope_settings(config)
    if scaling.get("rope_type") == "proportional":
        return proportional(scaling, head_size)
    scale = scaling.choose("rope_type", SCALINGS, "default")
    size = int(head_size * scaling.get("partial_rotary_factor", 1))
    return replace(scale(scaling, scaling.get("rope_theta", 10000), size), interleaved=interleaved)


def proportional(scaling: Config, head_size: int) -> Rope:
    """The pairs are those of the whole head, and the slowest do not rotate."""
    plain = frequencies(scaling["rope_theta"], head_size) / scaling.get("factor", 1)
    return Rope(plain * (torch.arange(len(plain)) < scaling.get("partial_rotary_factor", 1) * head_size // 2))


def unscaled(scaling: Config, base: float, size: int) -> Rope:
    return Rope(frequencies(base, size))


def linear(scaling: Config, base: float, size: int) -> Rope:
    return Rope(frequencies(base, size) / scaling["factor"])


def dynamic(scaling: Config, base: float, size: int) -> Rope:
    """Past the trained context it takes the frequencies of `max_model_len`, and not those of the length so far."""
    scaling.require(alpha=None)
    trained = scaling["max_position_embeddings"]
    if scaling.max_model_len <= trained:
        return Rope(frequencies(base, size))
    stretched = base * (1 + scaling["factor"] * (scaling.max_model_len / trained - 1)) ** (size / (size - 2))
    return Rope(frequencies(base, size), switch=trained, long_frequencies=frequencies(stretched, size))


def llama3(scaling: Config, base: float, size: int) -> Rope:
    plain = frequencies(base, size)
    turns = plain * scaling.first(*CONTEXT_KEYS) / math.tau
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return Rope(torch.lerp(plain / scaling["factor"], plain, kept))


def yarn(scaling: Config, base: float, size: int) -> Rope:
    scaling.require(extrapolation_factor=1, attn_factor=1)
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
    magnitude = yarn_mscale(factor)
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        magnitude = yarn_mscale(factor, scaling["mscale"]) / yarn_mscale(factor, scaling["mscale_all_dim"])
    return Rope(torch.lerp(plain, plain / factor, slowed), scaling.get("attention_factor", magnitude))


def yarn_mscale(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def long_rope(scaling: Config, base: float, size: int) -> Rope:
    scaling.require(short_mscale=None, long_mscale=None)
    trained = scaling.first(*CONTEXT_KEYS)
    for key in "short_factor", "long_factor":
        if len(scaling[key]) != size // 2:
            raise scaling.refusal(key, f"It needs {size // 2} numbers, one for each pair.")
    short, long = (frequencies(base, size) / torch.tensor(scaling[key]) for key in ("short_factor", "long_factor"))
    magnitude = scaling.get("attention_factor", math.sqrt(1 + math.log(max(stretch(scaling), 1), trained)))
    if scaling.max_model_len <= trained:
        return Rope(short, magnitude)
    return Rope(short, magnitude, switch=trained, long_frequencies=long)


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
