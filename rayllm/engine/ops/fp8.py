"""Products of FP8 (e4m3) activations with FP8 weights.

A quantized x is uint8 [tokens, inputs + TAIL]: each row's numbers, and then its float32 scale.
"""

import torch
from torch import Tensor

from rayllm.engine.ops.activation import Activation, activate
from rayllm.engine.ops.extension import has_hopper_kernels, kernels, uses_kernels
from rayllm.engine.ops.linear import FUSED_GATES
from rayllm.engine.ops.tiling import COLUMNS, choose_tiling

FP8 = torch.float8_e4m3fn
MOST = 448.0
TAIL = 128  # keeps the rows on cache lines
DYNAMIC = 0.0  # as a scale: each row gets its own


def to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-MOST, MOST).to(FP8)


def row_scales(x: Tensor) -> Tensor:
    """The float32 scales [rows, 1] that take each row's greatest number to FP8's."""
    return x.abs().amax(1, keepdim=True).float().clamp_(min=1e-12) / x.new_tensor(MOST, dtype=torch.float32)


def empty_quantized(x: Tensor) -> Tensor:
    return x.new_empty(len(x), x.shape[1] + TAIL, dtype=torch.uint8)


def quantize(x: Tensor, scale: float) -> Tensor:
    if not uses_kernels(x):
        return quantize_reference(x, scale)
    out = empty_quantized(x)
    kernels().quantize(out, x, scale)
    return out


def quantize_reference(x: Tensor, scale: float) -> Tensor:
    out = empty_quantized(x)
    values, scales = split(out)
    scales.copy_(row_scales(x)) if scale == DYNAMIC else scales.fill_(scale)
    values.copy_(to_fp8(x.float() * scales.reciprocal()))
    return out


def split(quantized: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the numbers, and of the scales [tokens, 1]."""
    return quantized[:, :-TAIL].view(FP8), quantized[:, -TAIL : 4 - TAIL].view(torch.float32)


def multiplies_in_fp8(outputs: int, inputs: int, device: torch.device, dtype: torch.dtype) -> bool:
    if device.type == "cpu" or dtype == torch.float32:
        return inputs % 4 == 0
    return has_hopper_kernels() and inputs % 128 == 0 and outputs % 8 == 0


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    gate: Activation | None,
    dtype: torch.dtype,
) -> Tensor:
    """x is quantized, and scales is float32 [outputs]. With a gate, the weight is [gate; up]."""
    tokens, (width, inputs), fused = len(x), weight.shape, gate in FUSED_GATES
    if not x.is_cuda or dtype == torch.float32 or not tokens:
        out, fused = fp8_linear_reference(x, weight, scales, bias).to(dtype), False
    else:
        out = x.new_empty(tokens, width // 2 if fused else width, dtype=dtype)
        tiling = choose_tiling(tokens, width, inputs // 2, COLUMNS[fused])
        kernels().linear_fp8(out, x, weight, scales, bias, int(gate or 0), *tiling)
    return out if gate is None or fused else activate(out, gate, gated=True)


def fp8_linear_reference(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    values, token_scales = split(x)
    out = (values.float() @ weight.float().T) * (token_scales * scales)
    return out if bias is None else out + bias
