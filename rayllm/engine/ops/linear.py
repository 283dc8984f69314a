"""Matrix products whose rows do not depend on one another."""

from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.ops.activation import Activation, activate


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [tokens, inputs] times the transpose of weight [outputs, inputs]."""
    return F.linear(x, weight, bias)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """The gated activation of a product with weight = [gate; up]."""
    return activate(linear(x, weight, bias), activation, gated=True)
