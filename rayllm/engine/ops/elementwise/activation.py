"""Activations, plain and gated, computed in float32 and rounded once."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial

from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.ops.common.extension import kernels, uses_kernels
from rayllm.engine.ops.elementwise.fp8 import empty_rows, quantize


class Activation(IntEnum):
    """Numbered as in `kernels/elementwise/activation.cuh`."""

    SILU = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3


FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: F.silu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: partial(F.gelu, approximate="tanh"),
    Activation.RELU: F.relu,
}


def activate(x: Tensor, activation: Activation, gated: bool, fp8_scale: float | None = None) -> Tensor:
    """Gives f(x); or, if gated, f(gate) * up for x = [gate | up]. With a scale, that is quantized."""
    if not uses_kernels(x):
        return quantize(activate_reference(x, activation, gated), fp8_scale)
    out = empty_rows(x, x.shape[1] // 2 if gated else x.shape[1], fp8_scale)
    kernels().activate(out, x, int(activation), gated, fp8_scale or 0.0)
    return out


def activate_reference(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    function = FUNCTIONS[activation]
    if not gated:
        return function(x.float()).to(x.dtype)
    gate, up = x.float().chunk(2, dim=-1)
    return function(gate).mul_(up).to(x.dtype)
