"""The feed-forward half of a layer."""

from dataclasses import dataclass

from torch import Tensor

from rayllm.engine.layers.linear import Linear
from rayllm.engine.layers.ranks import Group
from rayllm.engine.ops.elementwise.activation import Activation, activate
from rayllm.engine.ops.moe.experts import Experts, mix_experts


@dataclass(frozen=True)
class FeedForward:
    up: Linear  # [gate; up] if gated
    down: Linear
    activation: Activation
    gated: bool
    divisors: Tensor | None = None  # of the activation's outputs, which AWQ has multiplied into `down`

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        fp8_scale = self.down.fp8_scale if self.divisors is None else None
        if self.gated and fp8_scale is None:
            x = self.up(x, adapters, self.activation)
        else:  # a row's FP8 scale needs all of the row, which no tile of the product holds
            x = activate(self.up(x, adapters), self.activation, self.gated, fp8_scale)
        return self.down(x if self.divisors is None else x.div_(self.divisors), adapters)


@dataclass(frozen=True)
class MoE:
    """Each rank has a share of every expert."""

    router: Linear  # its outputs are padded; the one after the experts' is the gate of the shared expert
    count: int
    experts: Experts
    shared: FeedForward | None  # an expert that every token uses
    summed_over: Group

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        logits = self.router(x, adapters)
        out = self.summed_over.all_reduce(mix_experts(x, logits[:, : self.count], self.experts))
        if self.shared:
            out.addcmul_(self.shared(x, adapters), logits[:, self.count, None].sigmoid())
        return out
