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

    def __call__(self, x: Tensor) -> Tensor:
        if self.gated:
            return self.down(self.up.gated(x, self.activation))
        return self.down(activate(self.up(x), self.activation, gated=False))
