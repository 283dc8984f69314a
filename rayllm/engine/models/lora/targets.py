"""Where adapters can apply, and which of a module's rows and columns this rank has there."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, groupby

import torch

from rayllm.config import EngineConfig
from rayllm.engine.ops.gemm.lora import RANK_UNIT, LoRAWeights
from rayllm.engine.rounding import round_up


@dataclass(frozen=True)
class ModuleSlice:
    """Part of a module of the checkpoint."""

    module: str
    shape: tuple[int, int]  # of the whole: outputs, inputs
    outputs: range  # a padded vocabulary reaches past the shape
    inputs: range


@dataclass(frozen=True)
class LoRATarget:
    lora: LoRAWeights
    # For each expert, or for the one projection: runs of outputs that come from one module.
    members: list[list[list[ModuleSlice]]]
    looks_up: bool  # an embedding, whose `down` is [slots, tokens, rank]

    @property
    def shares(self) -> list[ModuleSlice]:
        """One of each module."""
        return [run[0] for parts in self.members for run in parts]


@dataclass
class LoRATargets:
    settings: EngineConfig
    device: torch.device
    dtype: torch.dtype
    base: str  # the prefix that module names leave out
    elsewhere: tuple[str, ...] = ()  # the modules of other stages
    all: list[LoRATarget] = field(default_factory=list)

    def add(self, shares: Sequence[ModuleSlice], looks_up: bool = False) -> LoRAWeights | None:
        """Makes the empty adapter slots of a projection with these outputs, if adapters are enabled."""
        if not self.settings.enable_lora:
            return None
        return self.add_group([shares], looks_up)

    def add_group(self, members: Sequence[Sequence[ModuleSlice]], looks_up: bool = False) -> LoRAWeights:
        """For projections of one shape, such as experts. Each adapter takes a slot for every one of them."""
        grouped = [[list(run) for _, run in groupby(shares, lambda share: share.module)] for shares in members]
        parts, slots = grouped[0], self.settings.max_loras * len(members)
        zeros = partial(torch.zeros, slots, dtype=self.dtype, device=self.device)
        ends = tuple(accumulate(sum(len(share.outputs) for share in run) for run in parts))
        rank = round_up(self.settings.max_lora_rank, RANK_UNIT)
        inputs = len(parts[0][0].inputs)
        down = zeros(inputs, rank) if looks_up else zeros(len(parts) * rank, inputs)
        lora = LoRAWeights(down, zeros(ends[-1], rank), zeros().int(), ends)
        self.all.append(LoRATarget(lora, grouped, looks_up))
        return lora
