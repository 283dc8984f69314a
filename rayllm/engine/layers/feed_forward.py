"""The feed-forward half of a layer."""

from dataclasses import dataclass

from torch import Tensor

from rayllm.engine.layers.linear import Linear
from rayllm.engine.ops.activation import Activation, activate


@dataclass(frozen=True)
class FeedForward:
    up: Linear  # [gate; up] if gated
    down: Linear
    activation: Activation
    gated: bool

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        if self.gated:
            return self.down(self.up.gated(x, self.activation, adapters), adapters)
        return self.down(activate(self.up(x, adapters), self.activation, gated=False), adapters)
