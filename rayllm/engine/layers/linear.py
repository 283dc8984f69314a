"""A projection, whole or one rank's share of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rayllm.engine.layers.ranks import ALONE, Group, Partial
from rayllm.engine.ops.elementwise.activation import Activation, activate
from rayllm.engine.ops.gemm.lora import LoRAWeights, lora_linear
from rayllm.engine.weights.weight import Fp8Weight, Weight


@dataclass(frozen=True)
class Linear:
    """`adapters` holds each token's LoRA slot. It is None when no token has one."""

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
        return self.partial(x, adapters, gate).sum()

    def partial(self, x: Tensor, adapters: Tensor | None, gate: Activation | None = None) -> Partial:
        if adapters is None or not self.lora:
            return Partial(self.weight.multiply(x, self.bias, gate), self.summed_over)
        out = lora_linear(x, lambda x: self.weight.multiply(x, self.bias), self.lora, adapters, gate)
        return Partial(out, self.summed_over)


@dataclass(frozen=True)
class JoinedLinear:
    """Projections of one input that cannot be one GEMM, since their formats differ or LoRA has too many parts."""

    parts: list[Linear]
    fp8_scale = None

    def __call__(self, x: Tensor, adapters: Tensor | None, gate: Activation | None = None) -> Tensor:
        out = torch.cat([part(x, adapters) for part in self.parts], 1)
        return out if gate is None else activate(out, gate, gated=True)


Projection = Linear | JoinedLinear
