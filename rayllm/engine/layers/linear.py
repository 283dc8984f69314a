"""A projection, whole or one rank's share of it."""

from dataclasses import dataclass

from torch import Tensor

from rayllm.engine.layers.ranks import ALONE, Group
from rayllm.engine.ops.activation import Activation, activate
from rayllm.engine.ops.linear import Overlap, linear
from rayllm.engine.ops.lora import Bank, expand, shrink
from rayllm.engine.weights.weight import Dense, Weight

MOST_HIDING_TOKENS = 64  # up to here a product leaves room for the adapters to shrink beside it


@dataclass(frozen=True)
class Linear:
    """`adapters` holds each token's slot in the bank. It is None when no token has one."""

    weight: Weight
    bias: Tensor | None = None
    bank: Bank | None = None
    summed_over: Group = ALONE  # the ranks that split the inputs; only the first has the bias

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        if adapters is None or not self.bank:
            return self.summed_over.all_reduce(self.weight.multiply(x, self.bias))
        if isinstance(self.weight, Dense) and len(x) <= MOST_HIDING_TOKENS:
            out = linear(x, self.weight.matrix, self.bias, Overlap.WHOLE)
        else:
            out = self.weight.multiply(x, self.bias)
        expand(out, shrink(x, self.bank, adapters), self.bank, adapters)
        return self.summed_over.all_reduce(out)

    def gated(self, x: Tensor, activation: Activation, adapters: Tensor | None) -> Tensor:
        """f(gate) * up, for outputs that are [gate; up]."""
        if adapters is None:
            return self.weight.multiply(x, self.bias, activation)
        return activate(self(x, adapters), activation, gated=True)
