"""A projection, whole or one rank's share of it."""

from dataclasses import dataclass

from torch import Tensor

from rayllm.engine.layers.ranks import ALONE, Group
from rayllm.engine.ops.elementwise.activation import Activation
from rayllm.engine.ops.gemm.lora import LoRAWeights, expand, shrink
from rayllm.engine.weights.weight import Fp8Weight, Weight


@dataclass(frozen=True)
class Linear:
    """`adapters` holds each token's slot in the bank. It is None when no token has one."""

    weight: Weight
    bias: Tensor | None = None
    lora: LoRAWeights | None = None
    summed_over: Group = ALONE  # the ranks that split the inputs; only the first has the bias

    @property
    def fp8_scale(self) -> float | None:
        """If there is one, whatever makes x may quantize it so. An adapter needs the numbers whole."""
        return self.weight.input_scale if isinstance(self.weight, Fp8Weight) and not self.lora else None

    def __call__(self, x: Tensor, adapters: Tensor | None, gate: Activation | None = None) -> Tensor:
        """With a gate, the outputs are [gate; up], and this gives f(gate) * up."""
        if adapters is None or not self.lora:
            return self.summed_over.all_reduce(self.weight.multiply(x, self.bias, gate))
        base = self.weight.multiply(x, self.bias)
        return self.summed_over.all_reduce(expand(base, shrink(x, self.lora, adapters), self.lora, adapters, gate))
