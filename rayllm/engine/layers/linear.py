"""A projection, whole or one rank's share of it."""

from dataclasses import dataclass

from torch import Tensor

from rayllm.engine.layers.ranks import ALONE, Group
from rayllm.engine.ops.activation import Activation
from rayllm.engine.weights.weight import Weight


@dataclass(frozen=True)
class Linear:
    weight: Weight
    bias: Tensor | None = None
    summed_over: Group = ALONE  # the ranks that split the inputs; only the first has the bias

    def __call__(self, x: Tensor) -> Tensor:
        return self.summed_over.all_reduce(self.weight.multiply(x, self.bias))

    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        """f(gate) * up, for outputs that are [gate; up]."""
        return self.weight.multiply_gated(x, self.bias, activation)
