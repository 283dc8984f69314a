"""Where adapters can apply, and which of a module's rows and columns this rank has there."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby

import torch
from torch import Tensor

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
    parts: list[list[ModuleSlice]]  # runs of outputs that come from one module
    looks_up: bool  # an embedding, whose `down` is [slots, tokens, rank]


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
        parts = [list(run) for _, run in groupby(shares, lambda share: share.module)]
        ends = tuple(accumulate(sum(len(share.outputs) for share in run) for run in parts))
        rank = round_up(self.settings.max_lora_rank, RANK_UNIT)
        inputs = len(shares[0].inputs)
        down = self.zeros(inputs, rank) if looks_up else self.zeros(len(parts) * rank, inputs)
        lora = LoRAWeights(down, self.zeros(ends[-1], rank), self.zeros().int(), ends)
        self.all.append(LoRATarget(lora, parts, looks_up))
        return lora

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(self.settings.max_loras, *shape, dtype=self.dtype, device=self.device)
