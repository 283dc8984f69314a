"""Matrix products whose rows do not depend on one another."""

from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.ops.activation import Activation, activate
from rayllm.engine.ops.cublas import cublas_linear
from rayllm.engine.ops.extension import has_hopper_kernels, kernels, uses_kernels
from rayllm.engine.ops.tiling import choose_tiling

FUSED_GATES = (Activation.SILU, Activation.GELU_TANH)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [tokens, inputs] times the transpose of weight [outputs, inputs]."""
    if not uses_kernels(x) or not len(x):
        return F.linear(x, weight, bias)
    return own_linear(x, weight, bias, None) if has_own_kernel(weight) else cublas_linear(x, weight, bias)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """The gated activation of a product with weight = [gate; up]."""
    if uses_kernels(x) and len(x) and activation in FUSED_GATES and has_own_kernel(weight):
        return own_linear(x, weight, bias, activation)
    return activate(linear(x, weight, bias), activation, gated=True)


def has_own_kernel(weight: Tensor) -> bool:
    outputs, inputs = weight.shape
    return has_hopper_kernels() and inputs % 64 == 0 and outputs % 8 == 0


def own_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gate: Activation | None) -> Tensor:
    tokens, (width, inputs), gated = x.shape[0], weight.shape, gate is not None
    out = x.new_empty(tokens, width // 2 if gated else width)
    kernels().linear(out, x, weight, bias, int(gate or 0), *choose_tiling(tokens, width, inputs, gated))
    return out
