"""A gated delta net or a Mamba-2 mixer, over this rank's heads."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.layers.linear import Linear, Projection
from rayllm.engine.ops.cache.batch import Batch
from rayllm.engine.ops.recurrent.gated_norm import GatedNorm, gated_norm
from rayllm.engine.ops.recurrent.plan import StateCache
from rayllm.engine.ops.recurrent.scan import Recurrence, recur


@dataclass(frozen=True)
class RecurrentMixer:
    projection: Projection  # the norm's gates, and then the recurrence's inputs
    recurrence: Recurrence
    norm: GatedNorm
    out: Linear

    def __call__(self, x: Tensor, batch: Batch, cache: StateCache) -> Tensor:
        projected, size = self.projection(x, batch.adapters), len(self.norm.weight)
        if padding := size + cache.shape.channels - projected.shape[1]:
            projected = F.pad(projected, (0, padding))
        return gated_norm(recur(projected[:, size:], self.recurrence, cache, batch), projected[:, :size], self.norm)
