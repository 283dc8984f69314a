"""Activations, plain and gated, computed in float32 and rounded once."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from rayllm.engine.ops.common.extension import kernels, uses_kernels
from rayllm.engine.ops.elementwise.fp8 import empty_rows, quantize

SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0  # gpt-oss's


class Activation(IntEnum):
    """Numbered as in `kernels/elementwise/activation.cuh`."""

    SILU = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3
    RELU2 = 4
    SIGMOID = 5
    SWIGLU_OAI = 6  # it also clamps both operands, and adds 1 to `up`


FUSED_GATES = (Activation.SILU, Activation.GELU_TANH, Activation.SWIGLU_OAI)  # into a GEMM's epilogue
FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: F.silu,
    Activation.GELU: F.gelu,
    Activation.GELU_TANH: partial(F.gelu, approximate="tanh"),
    Activation.RELU: F.relu,
    Activation.RELU2: lambda x: F.relu(x).square(),
    Activation.SIGMOID: torch.sigmoid,
    Activation.SWIGLU_OAI: lambda x: x * torch.sigmoid(SWIGLU_ALPHA * x),
}


def activate(x: Tensor, activation: Activation, gated: bool, fp8_scale: float | None = None) -> Tensor:
    """Gives f(x); or, if gated, f(gate) * up for x = [gate | up]. With a scale, that is quantized."""
    gate, up = x.chunk(2, dim=1) if gated else (x, None)
    return act_and_mul(gate, up, activation, fp8_scale)


def act_and_mul(gate: Tensor, up: Tensor | None, activation: Activation, fp8_scale: float | None = None) -> Tensor:
    if not uses_kernels(gate):
        return quantize(act_and_mul_reference(gate, up, activation), fp8_scale)
    out = empty_rows(gate, gate.shape[1], fp8_scale)
    kernels().activate(out, gate, up, int(activation), fp8_scale or 0.0)
    return out


def act_and_mul_reference(gate: Tensor, up: Tensor | None, activation: Activation) -> Tensor:
    x = gate.float()
    if activation is Activation.SWIGLU_OAI:
        x = x.clamp(max=SWIGLU_LIMIT)
        up = (torch.ones_like(x) if up is None else up.float()).clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
    out = FUNCTIONS[activation](x)
    return (out if up is None else out.mul_(up)).to(gate.dtype)
